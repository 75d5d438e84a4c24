// The drawing. Whatever the service names goes into the page through `make`, and so only ever as text.

const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

let cards = [];
let edges = [];

function drawGraph(boxes) {
  const columns = [];
  const places = [];
  const place = (element, depth, from) => {
    const made = { element, depth, from };
    (columns[depth] ??= []).push(made);
    return made;
  };
  // An edge that skips a column takes a place in it, so that it never runs behind a box.
  const reach = (start, depth) => {
    while (start.depth < depth) start = start.next ??= place(make("div", "through"), start.depth + 1, [start]);
    return start;
  };
  cards = boxes.map((box) => {
    const card = make("div", "box", make("span", "health"), make("b", "", box.name));
    card.append(make("small", "", box.detail), make("dl"));
    card.title = box.references.length ? `reads ${box.references.join(", ")}` : "";
    const depth = Math.max(-1, ...box.sources.map((source) => places[source].depth)) + 1;
    places.push(place(card, depth, box.sources.map((source) => reach(places[source], depth - 1))));
    return card;
  });
  // Each box stands level with those that it reads, which keeps most edges from crossing.
  const level = ({ from }) => from.reduce((sum, source) => sum + source.row, 0) / (from.length || 1);
  for (const column of columns) column.sort((a, b) => level(a) - level(b)).forEach((p, row) => (p.row = row));
  edges = columns.flat().flatMap(({ element, from }) => from.map((source) => [source.element, element]));
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  $("graph").replaceChildren(svg, ...columns.map((c) => make("div", "column", ...c.map((p) => p.element))));
}

function drawEdges() {
  const svg = $("graph").firstChild;
  svg?.replaceChildren(
    ...edges.map(([from, to]) => {
      const [x, y] = [from.offsetLeft + from.offsetWidth, from.offsetTop + from.offsetHeight / 2];
      const [endX, endY] = [to.offsetLeft, to.offsetTop + to.offsetHeight / 2];
      const middle = (x + endX) / 2;
      const end = to.className === "through" ? `h${to.offsetWidth}` : "m-7,-4 l7,4 l-7,4";
      const path = document.createElementNS(svg.namespaceURI, "path");
      path.setAttribute("d", `M${x},${y} C${middle},${y} ${middle},${endY} ${endX},${endY} ${end}`);
      return path;
    }),
  );
}

const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const percent = (share) => `${Math.round(share * 100)}%`;
const perSecond = (rate) => `${number(rate)}/s`;
const duration = (seconds) => (seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`);
const FIGURES = {
  requests: ["requests", perSecond],
  answers: ["answers", perSecond],
  failures: ["failures", perSecond],
  rows: ["rows", perSecond],
  seconds: ["latency", duration],
  batch: ["rows a batch", number],
  busy: ["busy", percent],
  replicas: ["replicas", number],
};

function showFigures(boxes) {
  boxes.forEach((figures, index) => {
    const lines = Object.entries(FIGURES)
      .filter(([key]) => key in figures)
      .map(([key, [label, format]]) => [label, figures[key] === null ? "–" : format(figures[key])]);
    for (const { name, absent, differs } of figures.members ?? []) {
      if (absent) lines.push([`${name} absent`, perSecond(absent)]);
      else if (differs !== null) lines.push([`${name} differs`, percent(differs)]);
    }
    const card = cards[index];
    card.dataset.health = card.firstChild.textContent = figures.health;
    card.lastChild.replaceChildren(...lines.flatMap(([a, b]) => [make("dt", "", a), make("dd", "", b)]));
  });
  drawEdges();
}

new ResizeObserver(drawEdges).observe($("graph"));
