// Asks the router what it serves, and then for its figures once a second. Paths are relative, so that the
// page also works behind a prefix. The key stays in this variable, and is gone with the tab.

// A router waits two seconds for a frozen replica's metrics. One that takes twice as long is frozen itself.
const PATIENCE_MS = 4000;

let key = "";
let service = null;

// Gives the reply with its `text` and the `value` of that, or throws the server's message.
async function call(path, request = {}) {
  const headers = { ...request.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  // Behind a proxy that rewrites Host, the server could not otherwise tell that this page is its own.
  headers["Ensemble-Page-Origin"] = location.origin;
  const reply = await fetch(path, { ...request, headers });
  const text = await reply.text();
  if (reply.ok) return { text, value: JSON.parse(text, keepLongIntegers), headers: reply.headers };
  const isOurs = reply.headers.get("Content-Type") === "application/json";
  const message = isOurs ? JSON.parse(text).error : `a proxy answered ${reply.status} ${reply.statusText}`;
  throw new Error(message, { cause: reply.status });
}

// JavaScript would round a 64-bit integer.
function keepLongIntegers(_, value, context) {
  const isLong = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isLong && context ? JSON.rawJSON(context.source) : value;
}

async function ask(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).value;
}

function showStatus(health, text, causes = []) {
  $("status").dataset.health = health;
  $("status").textContent = text;
  $("causes").textContent =
    causes.slice(0, 3).join(" · ") + (causes.length > 3 ? ` · ${causes.length - 3} more` : "");
}

async function refresh() {
  const live = await ask("page/live");
  const changed = () => live.revision !== service?.revision || live.ready !== service.ready;
  if (changed()) {
    service = await ask("page/service");
    document.title = $("name").textContent = service.name;
    $("revision").textContent = `revision ${service.revision}`;
    drawForm(service);
  }
  $("main").hidden = false;
  // In a rollout, the two answers may be of different revisions.
  drawGraph(service, changed() ? null : live.boxes);
  drawCanary(live.canary, live.revision);
  showStatus(live.health, live.health === "ok" ? "serving" : live.health, live.causes);
}

function askForKey() {
  showStatus("down", key ? "that key was refused" : "");
  $("main").hidden = true;
  $("login").hidden = false;
  $("key").focus();
}

async function watch() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.cause === 401) return askForKey();
    const silence = `the router has been silent for ${PATIENCE_MS / 1000} s`;
    const cause = error instanceof TypeError ? "the router cannot be reached" : error.message;
    showStatus("down", "not answering", [error.name === "TimeoutError" ? silence : cause]);
    if (service) drawGraph(service, null);
    drawCanary(null);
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
