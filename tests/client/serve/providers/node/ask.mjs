import { OFREPProvider } from "@openfeature/ofrep-provider";
import { OpenFeature } from "@openfeature/server-sdk";

const [baseUrl, token, oddKey] = process.argv.slice(2);
await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl, headers: [["Authorization", `Bearer ${token}`]] }));
const client = OpenFeature.getClient();
const user = { targetingKey: "node", side: "a", plan: { name: "free" } };

for (const { value, variant, errorCode, flagMetadata } of [
  await client.getStringDetails("banner", "default", { ...user, eligible: ["b"] }),
  await client.getBooleanDetails("dark", false, user),
  await client.getNumberDetails("size", 0, user),
  await client.getStringDetails(oddKey, "default", user),
  await client.getStringDetails("unknown", "default", user),
  await client.getStringDetails("checkout", "default", {}),
]) {
  console.log(JSON.stringify([value, variant, errorCode, flagMetadata]));
}
