// The episode page: one run, or two side by side under one scrubber.
"use strict";

const PLAY_MS = 500;

function startViewer(list) {
  const slider = byId("step");
  let state, panes = [], unit = "Step", timer = null, opening = 0, saving = null;

  function seek(at) {
    slider.value = at; // the slider clamps the value
    panes.forEach((pane) => pane.show(slider.valueAsNumber));
    byId("position").textContent = `${unit} ${slider.value} / ${slider.max}`;
    state.set("step", slider.value);
    clearTimeout(saving); // browsers limit how often an address may change
    saving = setTimeout(() => history.replaceState(null, "", `#${state}`), 200);
  }

  function play(on) {
    clearInterval(timer);
    byId("play").textContent = on ? "Pause" : "Play";
    if (on && slider.value === slider.max) seek(0);
    timer = on ? setInterval(() => (slider.value === slider.max ? play(false) : move(1)), PLAY_MS) : null;
  }

  const move = (steps) => seek(slider.valueAsNumber + steps);

  function jump(kind, backwards) {
    seek(nextOf(panes.flatMap(({ moments }) => stepsWith(moments, kind)), slider.valueAsNumber, backwards));
  }

  // Previous and Next follow the list from the row that was opened. If the reader has chosen another run since,
  // `from` names that row's run, and the chosen run stays on show.
  function link() {
    const query = new URLSearchParams(state.get("list") ?? "");
    const rows = select(list, query).filter((other) => other.file);
    const origin = find(state.get("key"), state.get("from") ?? state.get("run"));
    const at = rows.indexOf(origin);
    const chosen = state.has("from") && state.get("from") !== state.get("run");
    const isOther = (row) => !chosen || row.key !== origin.key;
    const neighbours = at < 0 ? [] : [rows.slice(0, at).findLast(isOther), rows.slice(at + 1).find(isOther)];
    ["earlier", "later"].forEach((id, side) => {
      const other = neighbours[side];
      byId(id).ariaDisabled = !other;
      if (!other) return byId(id).removeAttribute("href"); // it keeps the focus, since it has a tabindex
      const more = state.get("with") ? { with: state.get("with") } : {};
      if (chosen && find(other.key, state.get("run"))) Object.assign(more, { run: state.get("run"), from: other.values[1] });
      byId(id).href = viewerAddress(list, other, query, more);
    });
    byId("place").textContent = at < 0 ? "" : `${at + 1} of ${rows.length} in the list`;
    document.querySelector(".brand").href = `index.html#top?${query}`;
    byId("back").href = `index.html#episodes?${query}${at < 0 ? "" : `&row=${list.rows.indexOf(origin)}`}`;
  }

  function find(key, run) {
    return list.rows.find((row) => row.key === key && row.file && (run === null || row.values[1] === run));
  }

  // Why a run that the address names cannot be shown.
  function absence(run) {
    const noun = list.noun.toLowerCase();
    if (list.runs.some(({ name }) => name === run)) return `The run “${run}” has no steps of this ${noun}.`;
    return `This report has no run “${run}”.`;
  }

  function say(message) {
    byId("message").textContent = message;
    byId("message").hidden = !message;
  }

  function offer(id, rows, chosen, first = []) {
    const options = rows.map((row) => new Option(row.values[1], row.values[1], false, row === chosen));
    byId(id).replaceChildren(...first, ...options);
    byId(id).parentNode.hidden = byId(id).length < 2 && byId(id) !== document.activeElement;
  }

  function showPanes(drawn) {
    if (byId("panes").contains(document.activeElement)) byId("title").focus();
    panes = drawn;
    byId("panes").replaceChildren(...panes.map((pane) => pane.node));
    byId("scrubber").hidden = !panes.length;
  }

  async function open() {
    const mine = ++opening;
    clearTimeout(saving);
    play(false);
    state = new URLSearchParams(location.hash.slice(1));
    const [key, run, beside] = ["key", "run", "with"].map((name) => state.get(name) || null);
    const rows = list.rows.filter((row) => row.key === key && row.file);
    const first = find(key, run);
    const wantsTwo = beside && beside !== first?.values[1];
    const second = wantsTwo ? find(key, beside) : undefined;
    if (first) state.set("run", first.values[1]);
    offer("run", rows, first, first ? [] : [new Option("choose one", "")]);
    offer("with", first ? rows.filter((row) => row !== first) : [], second, [new Option("nothing", "")]);
    link();
    document.title = byId("title").textContent = rows.length ? key : "Not found";
    say(wantsTwo && !second ? `${absence(beside)} Nothing is shown beside this one.` : "");
    try {
      if (!rows.length) throw new Error(`This report has no such ${list.noun.toLowerCase()}.`);
      if (!first) throw new Error(`${absence(run)} Choose another under Run.`);
      const loaded = await Promise.all([first, second].filter(Boolean).map(async (row) => {
        const detail = await load(row.file);
        const [images, shapes] = await Promise.all([detail.images, detail.shapes].map(load));
        return { row, detail: { ...detail, shapes }, images };
      }));
      if (mine !== opening) return;
      const details = loaded.map(({ detail }) => detail);
      showPanes(loaded.map((episode) => drawPane(list, episode, frameOf(details), seek)));
      slider.ariaLabel = unit = details[0].unit;
      slider.max = Math.max(1, ...details.map(({ moments }) => moments.length)) - 1;
      seek(parseInt(state.get("step")) || 0);
    } catch (error) {
      if (mine !== opening) return;
      showPanes([]);
      byId("panes").append(html("p", { class: "warnings", role: "alert" }, error.message));
    }
  }

  for (const id of ["run", "with"]) {
    let byPointer = false;
    for (const type of ["pointerdown", "keydown"]) byId(id).addEventListener(type, () => (byPointer = type === "pointerdown"));
    byId(id).onchange = async ({ target }) => {
      if (id === "run" && find(state.get("key"), state.get("run"))) {
        if (!state.has("from")) state.set("from", state.get("run"));
        if (state.get("with") === target.value) state.set("with", state.get("run")); // the two change places
      }
      state.set(id, target.value);
      history.replaceState(null, "", `#${state}`);
      await open();
      if (byPointer) slider.focus({ preventScroll: true }); // so that the arrow keys move through the steps again
    };
  }
  slider.oninput = () => seek(slider.value);
  byId("step-back").onclick = () => move(-1);
  byId("step-on").onclick = () => move(1);
  byId("play").onclick = () => play(!timer);
  addEventListener("keydown", (event) => {
    const far = event.shiftKey ? 10 : 1;
    const jumps = Object.entries(EVENTS).map(([kind, { key }]) => [key, () => jump(kind, event.shiftKey)]);
    const action = {
      ...Object.fromEntries(jumps),
      n: () => byId("later").click(),
      p: () => byId("earlier").click(),
      ArrowLeft: () => move(-far),
      ArrowRight: () => move(far),
      Home: () => seek(0),
      End: () => seek(slider.max),
      " ": () => play(!timer),
    }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    const taken = event.target.tagName === "SELECT" || (event.target.tagName === "BUTTON" && event.key === " ");
    if (!action || taken || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  });
  addEventListener("hashchange", () => {
    scrollTo(0, 0);
    if (!document.activeElement.closest(".top")) byId("title").focus();
    open();
  });
  byId("title").focus({ preventScroll: true });
  open();
}

loadList().then(startViewer, (error) => (byId("panes").textContent = error.message));
