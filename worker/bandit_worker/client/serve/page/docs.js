// Shows the OpenAPI document, with a form for each request. Every text is added as text, never as markup.

const token = document.querySelector("#token");
const notice = document.querySelector("#notice");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat());
  return made;
}

const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

function table(title, rows) {
  const row = ([name, ...cells]) => element("tr", {}, element("th", {}, name), element("td", {}, ...cells));
  return rows.length ? [element("h3", {}, title), element("table", {}, rows.map(row))] : [];
}

function ask(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (token.value) headers.Authorization = `Bearer ${token.value.trim()}`;
  return fetch(`.${path}`, { ...options, headers }); // relative, so that it works under a proxy's prefix
}

const choices = (schema) => (schema.anyOf ?? schema.oneOf)?.flatMap(choices) ?? [schema];
const modelOf = (schema) => schema.$ref?.split("/").pop();

function typeOf(schema) {
  const name = (each) => modelOf(each) ?? (each.type === "array" ? `list of (${typeOf(each.items)})` : each.type);
  return [...new Set(choices(schema).map(name))].filter((each) => each !== "null").join(", ");
}

function fields(schema, models, prefix = "") {
  const { properties = {}, required = [] } = models[modelOf(schema)] ?? {};
  return Object.entries(properties).flatMap(([name, field]) => {
    // An impression is passed back as it came, so its fields are not listed.
    const inner = choices(field).find((each) => modelOf(each) && modelOf(each) !== "Impression");
    const kind = (inner ? "object" : typeOf(field)) + (required.includes(name) ? "; required" : "");
    const text = field.description ?? (inner && models[modelOf(inner)].description);
    return [[prefix + name, prose(text), element("small", {}, kind)], ...(inner ? fields(inner, models, `${name}.`) : [])];
  });
}

function form(path, method, { parameters }, body) {
  const inputs = parameters.map(({ name, example = "" }) => element("input", { name, value: example }));
  const value = JSON.stringify(body?.example ?? {}, null, 2);
  const editor = body && element("textarea", { value, rows: value.split("\n").length, ariaLabel: "Body", spellcheck: false });
  const output = element("pre", { ariaLive: "polite" });

  async function onclick() {
    output.textContent = "";
    try {
      const filled = inputs.reduce((url, each) => url.replace(`{${each.name}}`, encodeURIComponent(each.value)), path);
      const response = await ask(filled, { method, body: editor?.value });
      const isJson = response.headers.get("Content-Type") === "application/json";
      const text = isJson ? JSON.stringify(await response.json(), null, 2) : await response.text();
      output.className = response.ok ? "" : "failed";
      output.textContent = `${response.status} ${response.statusText}\n${text}`;
    } catch (error) {
      output.className = "failed";
      output.textContent = `The request failed: ${error.message}`;
    }
  }

  const labels = inputs.map((input) => element("label", {}, input.name, input));
  return element("div", {}, labels, editor ?? [], element("button", { onclick }, "Send"), output);
}

function section(path, method, operation, models) {
  const body = operation.requestBody?.content["application/json"];
  const answers = Object.entries(operation.responses).map(([status, each]) => [status, prose(each.description)]);
  const description = element(
    "div",
    {},
    element("h2", {}, element("span", {}, method), ` ${path}`),
    operation.description.split("\n\n").map((each) => element("p", {}, prose(each))),
    table("Body", body ? fields(body.schema, models) : []),
    table("Answers", answers),
  );
  return element("section", { id: operation.operationId }, description, form(path, method, operation, body));
}

let shown;

async function load() {
  const typed = token.value;
  const text = await (await ask("/openapi.json")).text();
  if (typed !== token.value) return;
  const { paths, components } = JSON.parse(text);
  const hasExamples = "example" in paths["/decide"].post.requestBody.content["application/json"];
  document.querySelector("#sign-in").hidden = !components.securitySchemes.bearer;
  notice.textContent = hasExamples
    ? "Requests from this page are real. The examples send no impression, and their reward matches none."
    : typed
      ? "That is not the token."
      : "Enter the token to see examples for your config, and to send them.";
  if (text === shown) return; // keeps what has been typed into the forms
  shown = text;
  const sections = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, each]) => section(path, method.toUpperCase(), each, components.schemas)),
  );
  document.querySelector("main").replaceChildren(...sections);
}

token.oninput = () => load().catch((error) => (notice.textContent = `The API cannot be read: ${error.message}`));
token.oninput();
