// The step of a canary, and how the two revisions compare in the router that answered.

function drawCanary(canary, servingRevision) {
  $("canary").hidden = !canary;
  if (!canary) return;
  const shares = [
    canary.weight && `answers ${canary.weight}% of the requests`,
    canary.shadow && `gets copies of ${canary.shadow}% of the ${canary.weight ? "others" : "requests"}`,
  ];
  const headings = ["revision", "requests", "errors", "median", "95th percentile"];
  const share = shares.filter(Boolean).join(" and ") || "gets nothing";
  const panel = make(
    "div",
    "panel",
    make("p", "", make("b", "", `Step ${canary.step}`), ` · the candidate ${share}`),
    make(
      "table",
      "",
      make("tr", "note", ...headings.map((heading) => make("th", "", heading))),
      revisionRow("serving", servingRevision, canary.serving),
      revisionRow("candidate", canary.revision, canary.candidate),
    ),
    make("p", "findings", findings(canary).join(" · ")),
    make("p", "error", canary.message),
  );
  update($("canary").lastElementChild, panel);
}

function revisionRow(role, revision, { requests, errors, median, p95 }) {
  const cells = [
    requests.toLocaleString("en"),
    requests ? percent(errors / requests) : "",
    ...[median, p95].map((seconds) => (seconds === null ? "" : duration(seconds))),
  ];
  const name = make("td", "", `${role} `, make("small", "", revision));
  return make("tr", role, name, ...cells.map((cell) => make("td", "", cell)));
}

function findings({ compared, disagreed, shed, unsent, fallbacks, lastError }) {
  return [
    compared && `${percent(disagreed / compared)} of ${counted(compared, "compared answer")} disagree`,
    shed && `${shed.toLocaleString("en")} shed under load`,
    unsent && `${unsent.toLocaleString("en")} not sent`,
    fallbacks && `${counted(fallbacks, "request")} answered in the candidate's place`,
    lastError && `last error: ${lastError}`,
  ].filter(Boolean);
}
