// Elements and numbers. Strings only ever become text nodes, so a name cannot become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const table = (headings, rows) =>
  html("div", { class: "scrolls" },
    html("table", {},
      html("thead", {}, html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)))),
      html("tbody", {}, rows)));

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const whole = formatter({ maximumFractionDigits: 0 });
export const brief = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const threeDigits = formatter({ minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
export const amount = (value) => (Math.abs(value) < 100 ? threeDigits : whole)(value);
export const rate = formatter({ style: "percent", minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
export const share = formatter({ style: "percent", minimumFractionDigits: 1, maximumFractionDigits: 1 });
export const change = formatter({ style: "percent", minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "always" });

export function ago(time) {
  const seconds = Math.max((Date.now() - Date.parse(time)) / 1000, 0);
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit} ago`;
}
