// The digest, the hash and the draw, written from docs/serving.md. It prints its answers to the test vectors.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";

// RFC 7693. Node has only BLAKE2b-512, which does not begin with BLAKE2b-128.
const IV = [
  0x6a09e667f3bcc908n, 0xbb67ae8584caa73bn, 0x3c6ef372fe94f82bn, 0xa54ff53a5f1d36f1n,
  0x510e527fade682d1n, 0x9b05688c2b3e6c1fn, 0x1f83d9abfb41bd6bn, 0x5be0cd19137e2179n,
];
const SIGMA = [
  "0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8", "905724afe1bc683d",
  "2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a", "6fe9b308c2d714a5", "a2847615fb9e3cd0",
];
const LANES = ["048c", "159d", "26ae", "37bf", "05af", "16bc", "278d", "349e"];
const digits = (text) => [...text].map((each) => parseInt(each, 16));
const rotate = (word, by) => (word >> by) | (word << (64n - by));

function blake2b128(bytes) {
  const h = BigUint64Array.from(IV);
  h[0] ^= 0x01010010n;
  for (let start = 0; start < bytes.length; start += 128) {
    const block = Buffer.concat([bytes.subarray(start, start + 128)], 128);
    const v = BigUint64Array.from([...h, ...IV]);
    v[12] ^= BigInt(Math.min(start + 128, bytes.length));
    if (start + 128 >= bytes.length) v[14] = ~v[14];
    for (let round = 0; round < 12; round++) {
      const m = digits(SIGMA[round % 10]).map((index) => block.readBigUInt64LE(8 * index));
      for (const [a, b, c, d] of LANES.map(digits)) {
        for (const [first, second] of [[32n, 24n], [16n, 63n]]) {
          v[a] += v[b] + m.shift();
          v[d] = rotate(v[d] ^ v[a], first);
          v[c] += v[d];
          v[b] = rotate(v[b] ^ v[c], second);
        }
      }
    }
    for (let index = 0; index < 8; index++) h[index] ^= v[index] ^ v[index + 8];
  }
  const hash = Buffer.alloc(16);
  for (const index of [0, 1]) hash.writeBigUInt64LE(h[index], 8 * index);
  return hash;
}

function hashes({ experiment, unit, former_arm = null }) {
  const hash = blake2b128(Buffer.from([experiment, unit, ...(former_arm ? [former_arm] : [])].join("\0")));
  const [u, v] = [0, 8].map((at) => Number(hash.readBigUInt64LE(at) >> 11n) / 2 ** 53);
  const digest = createHash("sha256").update(unit).digest("hex").slice(0, 32);
  return { experiment, unit, former_arm, digest, hash: hash.toString("hex"), u, v };
}

function draw(policy, { unit, eligible }) {
  const { u, v } = hashes({ experiment: policy.experiment, unit });
  const sum = (arms) => arms.reduce((total, each) => total + each.share, 0);
  const uniform = policy.uniform_share;
  const served = policy.arms.filter((each) => each.weight > 0);
  let arms = served.map(({ arm, weight }) => ({ arm, share: Math.max(weight - uniform / served.length, 0) }));
  if (sum(arms) <= 1e-12) arms = served.map(({ arm, weight }) => ({ arm, share: weight }));
  arms = arms.filter((each) => !eligible || eligible.includes(each.arm));
  let point = ((u - uniform) / (1 - uniform)) * sum(arms);
  const { arm, share } =
    u < uniform ? arms[Math.floor(v * arms.length)] : arms.find((each) => (point -= each.share) < 0) ?? arms.at(-1);
  const propensity = Number((((1 - uniform) * share) / sum(arms) + uniform / arms.length).toFixed(12));
  return { unit, eligible, arm, propensity, holdout: u < policy.holdout };
}

const { units, draws } = JSON.parse(readFileSync(process.argv[2], "utf8"));
console.log(JSON.stringify({
  units: units.map(hashes),
  draws: draws.map(({ policy, cases }) => ({ policy, cases: cases.map((each) => draw(policy, each)) })),
}));
