// The graph: a column of cards, with a line of live figures for each step.

const HEADINGS = {
  latency: "The mean time of a call, with its queues",
  rate: "A model's rows, or else requests, a second",
  batch: "Rows in each forward pass",
  busy: "The share of its time that the model computes",
  differs: "How often its top class is not the ensemble's",
  replicas: "Those that answer, of those that there should be",
};

let redrawArrows = () => {};
new ResizeObserver(() => redrawArrows()).observe($("graph"));

// With `figures` of null, nothing is known of any step.
function drawGraph({ boxes, cards }, figures) {
  const times = boxes.map((box, at) => (callsModel(box) && figures?.[at].seconds) || 0);
  const longest = Math.max(...times);
  // While the service is down, calls are cut short, and their times say nothing.
  const slowest =
    times.filter(Boolean).length > 1 && figures.at(-1).health !== "down" ? times.indexOf(longest) : -1;
  const line = (at) =>
    lineFor(boxes[at], figures?.[at] ?? { health: "unknown" }, times[at] / longest, at === slowest);
  const elements = cards.map((card) => {
    const [first] = card.boxes;
    const caption = captionFor(card, boxes[first], figures?.[first].share);
    return make("div", `card ${boxes[first].kind}`, caption, ...card.boxes.map(line));
  });
  const headings = Object.entries(HEADINGS).map(([name, title]) =>
    Object.assign(make("span", name, name), { title }),
  );
  update(
    $("graph").lastChild,
    make("div", "", make("div", "headings", make("span"), ...headings), ...elements),
  );
  const arrows = cards.flatMap((card, to) => card.sources.map((from) => ({ from, to })));
  redrawArrows = () => drawArrows($("graph").querySelectorAll(".card"), arrows);
  redrawArrows();
}

function callsModel(box) {
  return box.kind === "model" || box.kind === "remote";
}

function captionFor(card, box, share) {
  if (!callsModel(box) || !(card.stage || box.condition)) return null;
  const known = box.condition ? share : 1;
  return make(
    "div",
    "caption",
    card.stage && make("b", "", `Stage ${card.stage}`),
    known != null && bar(known),
    make("span", "share", known == null ? "some rows" : `${percent(known)} of rows`),
    box.condition && make("code", "", box.condition),
  );
}

function lineFor(box, figures, shareOfLongest, isSlowest) {
  const { health, failures, absent } = figures;
  const label = make(
    "span",
    "label",
    make("b", "", box.name),
    !["ok", "unknown"].includes(health) && make("span", "tag health", health),
    isSlowest && make("span", "tag slowest", "slowest"),
    failures > 0 && make("small", "", `${rounded(failures)} failures/s`),
    absent?.length > 0 && make("small", "", `without ${absent.join(", ")}`),
    !["", "model"].includes(box.summary) && make("small", "", box.summary),
  );
  const cells = box.kind === "combine" ? [] : cellsFor(figures, shareOfLongest);
  const line = make("div", "box", label, ...cells);
  line.dataset.health = health;
  const reads = box.references.length && `reads ${box.references.join(", ")}`;
  const passes = figures.mostRows > 1 && `up to ${figures.mostRows} rows a pass`;
  line.title = [box.name, box.detail, reads, passes].filter(Boolean).join("\n");
  return line;
}

function cellsFor(figures, shareOfLongest) {
  // A figure that is null has not been measured lately, and one that is missing does not apply.
  const shown = (value, format) => (value === undefined ? "" : value === null ? "–" : format(value));
  const rate = figures.rows ?? figures.answers ?? figures.requests;
  const unit = "rows" in figures ? "rows/s" : "req/s";
  return [
    make("span", "latency", shown(figures.seconds, duration), shareOfLongest > 0 && bar(shareOfLongest)),
    make("span", "rate", shown(rate, rounded), rate !== undefined && make("small", "", ` ${unit}`)),
    make("span", "batch", shown(figures.batch, rounded)),
    make("span", "busy", shown(figures.busy, percent)),
    make("span", "differs", shown(figures.differs, percent)),
    make(
      "span",
      "replicas",
      shown(figures.replicas, (count) => `${count} of ${figures.wanted}`),
    ),
  ];
}
