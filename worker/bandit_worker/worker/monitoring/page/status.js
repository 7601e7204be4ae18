// Fetches the overview again and again, and draws it.

import { experimentCard } from "./experiment.js";
import { html, table, whole } from "./text.js";

const INTERVAL_MS = 2000, TIMEOUT_MS = 10000;
const OUTCOMES = ["read", "accepted", "duplicate", "late", "orphan", "invalid", "waiting", "skipped"];
const DROPPED = ["duplicate", "late", "orphan", "invalid"];

const byId = (id) => document.getElementById(id);
const capital = (word) => word[0].toUpperCase() + word.slice(1);
let timer, requests = 0;

function eventsTable(events) {
  return table(["", ...OUTCOMES.map(capital)], Object.entries(events).map(([stream, counts]) =>
    html("tr", {}, html("th", { scope: "row" }, capital(stream)), OUTCOMES.map((outcome) =>
      html("td", { class: DROPPED.includes(outcome) && counts[outcome] ? "dropped" : "" },
        outcome in counts ? whole(counts[outcome]) : "")))));
}

function draw({ experiments, matching, configured, events, warnings }) {
  const scrolled = () => [...document.querySelectorAll(".scrolls")];
  const offsets = scrolled().map((each) => each.scrollLeft);
  byId("warnings").replaceChildren(...warnings.map((text) => html("p", { class: "warning" }, text)));
  byId("experiments").replaceChildren(...experiments.map((each) => experimentCard(each, Number(byId("span").value))));
  byId("find").hidden = configured < 4 && !byId("find").value;
  byId("more").textContent = !configured ? "No experiment has started yet."
    : !matching ? "No experiment has such a name."
    : matching > experiments.length ? `${experiments.length} of ${whole(matching)} experiments. Find the others by name.`
    : "";
  byId("events").replaceChildren(html("h2", {}, "What became of the events"), eventsTable(events));
  byId("events").hidden = false;
  scrolled().forEach((each, place) => { each.scrollLeft = offsets[place] ?? 0; });
}

function showConnection(text, mood) {
  Object.assign(byId("connection"), { textContent: text, className: `pill ${mood}` });
}

async function fetchOverview() {
  const query = new URLSearchParams({ find: byId("find").value });
  try {
    const response = await fetch(`status.json?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function update() {
  clearTimeout(timer);
  const request = ++requests, overview = await fetchOverview();
  if (request !== requests) return;
  if (!document.hidden) timer = setTimeout(update, INTERVAL_MS);
  if (!overview) return showConnection("The worker does not answer", "bad");
  // Drawing would undo the selection of someone who is copying a name.
  if (String(getSelection()) && document.activeElement === document.body) return showConnection("Paused", "");
  showConnection("Live", "good");
  draw(overview);
}

byId("find").addEventListener("input", update);
byId("span").addEventListener("change", update);
document.addEventListener("visibilitychange", update);
update();
