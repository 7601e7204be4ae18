// One experiment's card.

import { intervalBar, regretChart, shareChart } from "./charts.js";
import { ago, amount, brief, change, html, rate, share, table, whole } from "./text.js";

const COLOURS = 8, SEGMENTS = 8;
const coloursByExperiment = new Map();

// An arm keeps its colour for as long as it stays in the chart.
function colourPicker(experiment, names) {
  const kept = [...coloursByExperiment.get(experiment) ?? []].filter(([name]) => names.includes(name));
  const colours = new Map(kept);
  const free = [...Array(COLOURS).keys()].filter((colour) => !kept.some(([, taken]) => taken === colour));
  for (const name of names.toSorted()) if (!colours.has(name)) colours.set(name, free.shift());
  coloursByExperiment.set(experiment, colours);
  return (name) => `colour-${colours.get(name) ?? "other"}`;
}

const swatch = (colour) => html("i", { class: `swatch ${colour}` });
const key = (colour, name) => html("span", {}, swatch(colour), html("bdi", {}, name));

const figure = (title, chart, keys) =>
  html("figure", {}, html("figcaption", {}, title), chart, html("div", { class: "legend" }, keys));

const fact = (label, value, note) =>
  html("div", {}, html("dt", {}, label), html("dd", {}, value, note && html("small", {}, note)));

function verdict({ policy, caveats }) {
  if (!policy.has_data) return html("p", { class: "verdict" }, html("span", { class: "pill" }, "No data yet"));
  const found = policy.verdict, leader = policy.arms.find((arm) => arm.arm === found?.leader);
  if (!leader || policy.arms.filter((arm) => arm.weight > 0).length < 2) return null;
  const part = found.expected_loss / Math.abs(leader.mean);
  const loss = part < 1 ? `${(100 * part).toFixed(2)}%` : `${amount(found.expected_loss)} for each ${policy.attribution}`;
  return html("p", { class: "verdict" },
    html("span", { class: `pill ${found.decided ? "good" : ""}` }, found.decided ? "Decided" : "Still learning"),
    " ", html("bdi", { class: "strong" }, leader.arm),
    ` leads. Showing only it is expected to lose ${loss} against the best arm. ${caveats.join(" ")}`);
}

// The headings of an arm's two counts.
const counts = (policy) =>
  [policy.attribution === "unit" ? "Units" : "Impressions", policy.goal === "click" ? "Clicks" : `Events of ${policy.goal}`];

function facts({ policy, report, impressions, clicks }) {
  const { lift } = policy, even = report?.even_split_regret;
  return html("dl", { class: "facts" },
    fact(counts(policy)[0], whole(impressions)),
    fact(counts(policy)[1], whole(clicks)),
    policy.attribution === "unit" && fact("Crossovers", whole(policy.crossovers)),
    policy.has_data && fact("Estimated regret", brief(policy.estimated_regret),
      [policy.regret_interval?.map(brief).join(" to "), even > 0 && `even split: ${brief(even)}`].filter(Boolean).join("; ")),
    lift && fact(`Lift for each ${policy.attribution}`, amount(lift.difference), lift.interval.map(amount).join(" to ")),
    report && fact("Windows still open", whole(report.pending_impressions)));
}

function charts(timeline, span, colourOf) {
  const bands = Object.keys(timeline.shares).toSorted()
    .map((name) => ({ name, colour: colourOf(name), shares: timeline.shares[name] }));
  const rest = timeline.regret.map((_, step) => bands.reduce((left, band) => left - band.shares[step], 1));
  if (rest.some((left) => left > 0.002)) bands.push({ name: "other arms", colour: "colour-other", shares: rest });
  return html("div", { class: "charts" },
    figure("Traffic share", shareChart(timeline, span, bands), bands.map((band) => key(band.colour, band.name))),
    figure("Reward lost against the best arm", regretChart(timeline, span),
      [key("bandit", "as served"), key("even", "an even split")]));
}

const meanFormat = ({ arms }) => (arms[0].posterior?.family === "beta" ? rate : amount);

function segmentsTable(policy, colourOf) {
  const value = meanFormat(policy), segments = policy.segments.filter(({ rates }) => rates.length);
  if (!policy.has_data || !segments.length) return [];
  const named = (found) => found && key(colourOf(found.arm), found.arm);
  return [
    table(["Segment", "Share", "Best arm", "Mean", "95% interval", "P(best)", "Next", "Its mean"],
      segments.slice(0, SEGMENTS).map(({ when, share: part, rates: [best, next] }) => html("tr", { class: "segment" },
        html("th", { scope: "row" }, html("bdi", {}, when.join(", ") || "everyone")),
        [share(part), named(best), value(best.mean), best.interval.map(value).join(" to "), share(best.p_best),
          named(next), next && value(next.mean)].map((cell) => html("td", {}, cell))))),
    html("p", { class: "quiet" }, segments.length > SEGMENTS && `and ${segments.length - SEGMENTS} smaller segments. `,
      "Each arm is shown to different visitors, so the means below do not rank the arms."),
  ];
}

function posteriors({ policy, has_context: hasContext }, colourOf) {
  const { arms } = policy, known = policy.has_data;
  // An arm that is not served may know nothing yet, and would squeeze the others into a dot.
  const ends = arms.filter((arm) => arm.weight > 0).flatMap((arm) => arm.interval);
  const scale = [Math.min(...ends), Math.max(...ends)];
  const value = meanFormat(policy), estimates = hasContext ? ["Mean where shown"] : ["Mean", "95% interval", "", "P(best)", "Weight"];
  return table(["Arm", ...estimates, "Traffic", ...counts(policy)],
    arms.map((arm) => html("tr", { class: arm.weight > 0 ? "" : "quiet" },
      html("th", { scope: "row" }, key(colourOf(arm.arm), arm.arm),
        arm.status !== "serving" && [" ", html("span", { class: "pill" }, arm.status)]),
      html("td", { class: "strong" }, known && value(hasContext ? arm.reward / (arm.impressions || 1) : arm.mean)),
      !hasContext && [
        html("td", {}, known && arm.interval.map(value).join(" to ")),
        html("td", { class: "wide" }, known && intervalBar(arm, scale, colourOf(arm.arm))),
        html("td", {}, share(arm.p_best)),
        html("td", {}, share(arm.weight))],
      [share(arm.traffic_share), whole(arm.impressions), whole(arm.clicks)]
        .map((text) => html("td", {}, text)))));
}

function comparisonsTable({ policy, comparisons }) {
  return table([`Against ${policy.control}`, "Metric", "Lift", "95% interval", "Result", "Guardrail"],
    comparisons.map(({ arm, metric, lift, interval, result, guardrail }) => html("tr", { class: "comparison" },
      html("th", { scope: "row" }, html("bdi", {}, arm)),
      [metric, interval && change(lift), interval?.map(change).join(" to "), result, guardrail]
        .map((text) => html("td", {}, text)))));
}

export function experimentCard(view, span) {
  const { name, policy, report, mismatch } = view;
  const card = (note, ...parts) =>
    html("section", { class: "card experiment" },
      html("div", { class: "title" }, html("h2", {}, name), html("span", { class: "quiet" }, note)), ...parts);
  if (!policy?.arms.length) return card("No policy yet. List its arms in the config, or send it impressions.");
  const colourOf = colourPicker(name, Object.keys(report?.timeline.shares ?? {}));
  const hidden = view.arms - policy.arms.length;
  return card(`${policy.policy} · version ${policy.version} · published ${ago(policy.published_at)}`,
    verdict(view),
    policy.arms.filter((arm) => arm.reason).map((arm) =>
      html("p", { class: "stop" }, html("bdi", { class: "strong" }, arm.arm), ` was stopped. ${arm.reason}`)),
    mismatch && html("p", { class: "warning" }, "Traffic does not follow the policy: ", html("bdi", {}, mismatch.arm),
      ` got ${share(mismatch.observed_share)} of it, where ${share(mismatch.expected_share)} was asked for.`),
    facts(view),
    report?.timeline.regret.length ? charts(report.timeline, span, colourOf) : null,
    segmentsTable(policy, colourOf),
    posteriors(view, colourOf),
    hidden > 0 ? html("p", { class: "quiet" }, `and ${whole(hidden)} more arms`) : null,
    view.comparisons.length ? comparisonsTable(view) : null,
    view.more_comparisons ? html("p", { class: "quiet" }, `and ${whole(view.more_comparisons)} more comparisons`) : null);
}
