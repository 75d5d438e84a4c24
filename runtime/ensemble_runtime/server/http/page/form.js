
// The form: a field for each input, sent as the Open Inference Protocol says.

const MOST_SHOWN = { values: 64, rows: 8, classes: 5 };

// Gives the field, and a function that reads it as the tensor's JSON and any bytes that follow the JSON.
function fieldFor(input) {
  const isText = input.datatype === "BYTES" && !input.lists && input.shape.every((size) => size === 1);
  const text = Object.assign(make("textarea"), { rows: 2, hidden: input.file });
  const file = Object.assign(make("input"), { type: "file", hidden: !isText, required: input.file });
  file.ariaLabel = `a file for ${input.name}`;
  if (input.data === null) text.placeholder = `A JSON array. Left empty: zeros, [${input.shape.join(", ")}]`;
  else text.value = isText ? [input.data].flat(Infinity)[0] : JSON.stringify(input.data);

  const read = () => {
    const entry = (shape, rest) =>
      `{"name":${JSON.stringify(input.name)},"datatype":"${input.datatype}","shape":[${shape}],${rest}}`;
    const binary = (...parts) => {
      const bytes = new Blob(parts);
      return { json: entry(input.shape, `"parameters":{"binary_data_size":${bytes.size}}`), bytes };
    };
    if (file.files.length) {
      const length = new DataView(new ArrayBuffer(4));
      length.setUint32(0, file.files[0].size, true);
      return binary(length, file.files[0]);
    }
    if (isText) return { json: entry(input.shape, `"data":[${JSON.stringify(text.value)}]`) };
    if (input.data === null && !text.value.trim()) return binary(new ArrayBuffer(input.bytes));
    const shape = [];
    try {
      for (let data = JSON.parse(text.value); Array.isArray(data); data = data[0]) shape.push(data.length);
    } catch (error) {
      throw new Error(`${input.name}: ${error.message}`);
    }
    // As it was typed: JavaScript would round a 64-bit integer.
    return { json: entry(shape, `"data":${shape.length ? text.value : `[${text.value}]`}`) };
  };
  const label = make("label", "", input.name, " ", make("small", "", input.type), text);
  return { element: make("div", "", label, file), read };
}

function requestFrom(fields) {
  const tensors = fields.map((field) => field.read());
  const json = new Blob([`{"inputs":[${tensors.map((tensor) => tensor.json)}]}`]);
  return {
    method: "POST",
    headers: { "Inference-Header-Content-Length": json.size },
    body: new Blob([json, ...tensors.map((tensor) => tensor.bytes ?? "")]),
  };
}

function showOutput({ name, datatype, shape, data }, { labels, last, json } = {}) {
  const isFloat = datatype.includes("F");
  const shown = (value) => (isFloat ? Number(Number(value).toPrecision(5)) : value);
  // Integers with labels are class numbers, unless their last axis is declared to hold the classes.
  const named = (value) => (datatype.includes("INT") && labels?.[value]) || shown(value);
  const hasClassAxis = isFloat ? last !== "batch" : last === labels?.length;
  let lines = [data.slice(0, MOST_SHOWN.values).map(named).join(", ")];
  let whole = data.length <= MOST_SHOWN.values;
  if (labels && hasClassAxis && labels.length === shape.at(-1) && datatype !== "BYTES") {
    const rows = data.length / labels.length;
    whole = rows <= MOST_SHOWN.rows;
    lines = Array.from({ length: Math.min(rows, MOST_SHOWN.rows) }, (_, row) =>
      labels
        .map((label, index) => [label, data[row * labels.length + index]])
        .sort((a, b) => b[1] - a[1])
        .slice(0, MOST_SHOWN.classes)
        .map(([label, score]) => `${label} ${shown(score)}`)
        .join(", "),
    );
  }
  if (json) {
    lines = data.slice(0, MOST_SHOWN.rows); // as they came: JavaScript would round a 64-bit integer
    whole = data.length <= MOST_SHOWN.rows;
  }
  const type = make("small", "", `${json ? "JSON" : datatype} [${shape.join(", ")}]`);
  return make("div", "", name, " ", type, make("pre", "", lines.join("\n") + (whole ? "" : " …")));
}

function drawForm(service, call) {
  const fields = service.inputs.map(fieldFor);
  $("fields").replaceChildren(...fields.map((field) => field.element));
  $("answer").replaceChildren();
  $("try").onsubmit = async (event) => {
    event.preventDefault();
    $("send").disabled = true;
    try {
      const started = performance.now();
      const { outputs, parameters } = await call(`v2/models/${service.model}/infer`, requestFrom(fields));
      const without = parameters.missing_members ? `, without ${parameters.missing_members}` : "";
      const described = (name) => service.outputs.find((output) => output.name === name);
      $("answer").replaceChildren(
        ...outputs.map((output) => showOutput(output, described(output.name))),
        make("small", "", `Answered in ${duration((performance.now() - started) / 1000)}${without}`),
      );
    } catch (error) {
      $("answer").replaceChildren(make("pre", "error", error.message));
    }
    $("send").disabled = false;
  };
}
