
// Asks the router what it serves, and then for its figures once a second. Paths are relative, so that the
// page also works behind a prefix. The key stays in this variable, and is gone with the tab.

let key = "";
let service = null;

async function call(path, request = {}) {
  const headers = { ...request.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  // Behind a proxy that rewrites Host, the server could not otherwise tell that this page is its own.
  headers["Ensemble-Page-Origin"] = location.origin;
  const reply = await fetch(path, { ...request, headers });
  // A 64-bit integer is kept as its digits.
  const exact = (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? context.source
      : value;
  const text = await reply.text();
  if (reply.ok) return JSON.parse(text, exact);
  const isOurs = reply.headers.get("Content-Type") === "application/json";
  throw new Error(isOurs ? JSON.parse(text).error : `status ${reply.status}`, { cause: reply.status });
}

function showService() {
  document.title = $("name").textContent = service.name;
  drawGraph(service.boxes);
  $("use").hidden = !service.ready;
  if (!service.ready) return;
  const row = (role) => (tensor) =>
    make("tr", "", ...[role, tensor.name, make("code", "", tensor.type)].map((cell) => make("td", "", cell)));
  $("signature").replaceChildren(...service.inputs.map(row("input")), ...service.outputs.map(row("output")));
  const url = new URL(`v2/models/${service.model}/infer`, location.origin + location.pathname).href;
  $("curl").textContent = `${service.curl} '${url.replaceAll("'", "%27")}'`;
  drawForm(service, call);
}

async function refresh() {
  const live = await call("page/live");
  const changed = () => live.revision !== service?.revision || live.ready !== service.ready;
  if (changed()) {
    service = await call("page/service");
    showService();
  }
  $("main").hidden = false;
  if (!changed()) showFigures(live.boxes); // in a rollout, the two answers may be of different revisions
  return `${live.ready ? "serving" : "loading"} · revision ${live.revision} · means of the last 10 s`;
}

async function watch() {
  try {
    if (!document.hidden) $("status").textContent = await refresh();
    document.body.className = "";
  } catch (error) {
    if (error.cause === 401) {
      $("status").textContent = key ? "that key was refused" : "";
      $("main").hidden = true;
      $("login").hidden = false;
      $("key").focus();
      return;
    }
    $("status").textContent = `the router does not answer: ${error.message}`;
    document.body.className = "stale";
  }
  setTimeout(watch, 1000);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
  $("login").hidden = true;
  watch();
};
watch();
