// An episode's timeline: a row for each kind of event, whose button is both its legend and the way to the next one.
"use strict";

const EVENTS = {
  view: { name: "Target in view", key: "t" },
  seated: { name: "Seated", key: "s" },
  collision: { name: "Collision", key: "c" },
  override: { name: "Override", key: "o" },
  flaw: { name: "Flawed reply", key: "f" },
};

// A moment's tags, as [kind, text].
const tagsOf = ({ events, bad }) => [...Object.entries(events), ...bad.map((text) => ["flaw", text])];

const stepsWith = (moments, kind) => [...moments.keys()].filter((at) => tagsOf(moments[at]).some(([own]) => own === kind));

// The next of `steps` after `from`, or the one before it. It wraps round at the ends.
function nextOf(steps, from, backwards) {
  const sorted = [...steps].sort((a, b) => (backwards ? b - a : a - b));
  return sorted.find((at) => (backwards ? at < from : at > from)) ?? sorted[0] ?? from;
}

function drawTimeline({ moments, recorded }, seek) {
  let now = 0;
  const rows = Object.entries(EVENTS).flatMap(([kind, { name, key }]) => {
    const steps = stepsWith(moments, kind);
    if (!steps.length && !recorded.includes(kind)) return [];
    const button = html("button",
      { class: `event-${kind}`, title: `Go to the next (${key.toUpperCase()}), or with Shift to the one before`,
        "aria-label": `Next ${name.toLowerCase()}, ${steps.length} in all`, "aria-keyshortcuts": key.toUpperCase() },
      html("span", {}, name), html("small", {}, String(steps.length)), html("kbd", {}, key.toUpperCase()), "›");
    button.disabled = !steps.length;
    button.onclick = ({ shiftKey }) => seek(nextOf(steps, now, shiftKey));
    const ticks = moments.map((moment, at) => {
      const tags = tagsOf(moment).filter(([own]) => own === kind).map(([, text]) => text);
      const tick = html("span", { class: tags.length ? "on" : "", title: [`${at}: ${moment.title}`, ...tags].join(" · ") });
      tick.onclick = () => seek(at);
      return tick;
    });
    return [button, html("div", { class: `ticks event-${kind}` }, ticks)];
  });
  const node = html("div", { class: "timeline" }, rows);

  function show(at) {
    now = at;
    for (const row of node.querySelectorAll(".ticks")) {
      row.querySelector(".now")?.classList.remove("now");
      row.children[at].classList.add("now");
    }
  }

  return { node, show };
}
