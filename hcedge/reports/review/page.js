"use strict";

const $ = (id) => document.getElementById(id);
const read = (block) => JSON.parse(block.textContent);
const page = read(document.querySelector("script.page"));
const uploads = page.uploads;
const pictures = document.querySelectorAll("script.pictures"); // Each is parsed only when its upload is shown.
const KEY = `hcedge-review-${read(document.querySelector("script.identity"))}`;
const BLOCKED = "1", ALLOWED = "0", UNDECIDED = "-";
const ROW_HEIGHT = 54, ROWS_PER_GROUP = 20;

const FILTERS = {
  All: () => true,
  Undecided: (index) => isOpen(index),
  Flagged: (index) => uploads[index].flagged,
  "No score": (index) => uploads[index].error,
  Blocked: (index) => state.decisions[index] === BLOCKED,
  Allowed: (index) => state.decisions[index] === ALLOWED,
};

// What a reload keeps. Decisions are one character for each upload, since all local pages share a few megabytes.
const none = UNDECIDED.repeat(uploads.length);
let state = { decisions: none, downloaded: none, undo: [], current: 0, filter: "All", unblurred: false };
let stored = true; // False once the browser has refused to store the state.
let listed = []; // The uploads that the filter took when it was chosen. A row does not vanish as it is decided.
let current, shown = false, zoomed = false;

function restore() {
  try {
    if (stored) state = JSON.parse(localStorage.getItem(KEY)) ?? state;
  } catch {
    stored = false;
  }
}

/** Change the state as it is stored now, because another tab may have the same page open. */
function update(change) {
  restore();
  Object.assign(state, change());
  try {
    localStorage.setItem(KEY, JSON.stringify(state));
  } catch {
    stored = false;
  }
  drawDecisions();
}

function element(name, className = "", ...children) {
  const made = document.createElement(name);
  if (className) made.className = className;
  made.append(...children); // A string becomes a text node, and never markup.
  return made;
}

const image = (src, className, alt) => Object.assign(element("img", className), { src, alt });
const count = (number) => number.toLocaleString("en");
const countOf = (filter) => uploads.filter((_, index) => FILTERS[filter](index)).length;
const labelName = (upload) => (upload.label ? "hateful" : "not hateful");
const colour = (upload) => (upload.error ? "amber" : upload.flagged ? "red" : "");
// An upload that cannot be decoded cannot be decided, because `remember` and `train` could not read it either.
const isOpen = (index) => uploads[index].swatch && state.decisions[index] === UNDECIDED;

function summary(upload) {
  if (upload.doubt !== null) return `Labelled ${labelName(upload)} · doubt ${Math.round(100 * upload.doubt)}%`;
  if (upload.error) return `No score · ${upload.score === null ? upload.code : `picture ${upload.score.toFixed(3)}`}`;
  return `${upload.flagged ? "Flagged" : "Passed"} · ${upload.score.toFixed(3)}${upload.match ? " · known" : ""}`;
}

const rows = uploads.map((upload, index) => {
  const swatch = element("span", "swatch");
  if (upload.swatch) swatch.style.backgroundImage = `url(${upload.swatch})`;
  const note = element("small", upload.doubt === null ? colour(upload) : "", summary(upload));
  const row = element("div", "row", swatch, element("bdi", "", upload.id), note, element("b"));
  row.setAttribute("role", "option");
  row.onclick = () => select(index, true);
  return row;
});

/** List the rows in groups, which the browser lays out only while they are in sight. */
function drawList(filter) {
  listed = [...uploads.keys()].filter(FILTERS[filter]);
  $("list").replaceChildren();
  for (let start = 0; start < listed.length; start += ROWS_PER_GROUP) {
    const group = element("div", "rows", ...listed.slice(start, start + ROWS_PER_GROUP).map((index) => rows[index]));
    group.style.height = `${group.children.length * ROW_HEIGHT}px`;
    $("list").append(group);
  }
  for (const button of $("filters").children) button.setAttribute("aria-pressed", button.name === filter);
  update(() => ({ filter }));
  select(listed.includes(current) ? current : (listed[0] ?? current));
}

function drawDecisions() {
  rows.forEach((row, index) => {
    const decision = state.decisions[index];
    if (row.decision === decision) return;
    row.decision = decision;
    const [className, textContent] = decision === BLOCKED ? ["red", "Blocked"] : ["green", "Allowed"];
    Object.assign(row.lastChild, { className, textContent, hidden: decision === UNDECIDED });
  });
  for (const button of $("filters").children) {
    const number = countOf(button.name);
    Object.assign(button, { textContent: `${button.name} ${count(number)}`, disabled: !number });
  }
  const decided = countOf("Blocked") + countOf("Allowed"), all = decided + countOf("Undecided");
  const due = decided > 0 && state.decisions !== state.downloaded;
  Object.assign($("progress"), { max: all || 1, value: decided });
  $("tally").textContent =
    `${count(decided)} of ${count(all)} decided${decided ? (due ? " · not yet downloaded" : " · downloaded") : ""}`;
  $("to-download").textContent = `Download ${count(decided)} decision${decided === 1 ? "" : "s"}`;
  $("download").disabled = !decided;
  $("download").classList.toggle("due", due);
  $("block").setAttribute("aria-pressed", state.decisions[current] === BLOCKED);
  $("allow").setAttribute("aria-pressed", state.decisions[current] === ALLOWED);
  $("block").disabled = $("allow").disabled = !uploads[current].swatch;
  $("clear").disabled = state.decisions[current] === UNDECIDED;
  $("undo").disabled = !state.undo.length;
  $("unblur").setAttribute("aria-pressed", state.unblurred);
  $("unsaved").hidden = stored;
}

function drawUpload() {
  const upload = uploads[current], visible = shown || state.unblurred;
  const caption = upload.caption ?? upload.read;
  const verdict = upload.flagged ? ["flagged", ...upload.outputs].join(", ") : "passed";
  const facts = [
    [upload.error ? "Score of the picture alone" : "Score", upload.score?.toFixed(3)],
    ["Result", upload.error ? `No score (${upload.code}): ${upload.error}` : verdict, colour(upload)],
    ["Scenes that were neither scored nor shown", upload.skipped && count(upload.skipped), "amber"],
    ["Known meme", upload.match && `${upload.match.id}, ${upload.match.label ? "blocked" : "allowed"} earlier`],
    ["Label", upload.label !== null && labelName(upload)],
    ["Chance that the label is wrong", upload.doubt !== null && `about ${Math.round(100 * upload.doubt)}%`],
    ["Caption", !caption && (upload.unread ? "OCR could not read the lettering." : !upload.error && "None")],
  ].filter(([, value]) => value);
  $("name").textContent = upload.id;
  $("facts").replaceChildren(
    ...facts.flatMap(([name, value, className]) => [element("dt", "", name), element("dd", className, value)]),
    caption ? element("dt", "", upload.caption === null ? "Caption, as OCR read it" : "Caption, as given") : "",
  );
  $("caption").textContent = caption;
  $("caption").classList.toggle("blurred", !visible);
  $("caption").setAttribute("aria-hidden", !visible);
  $("stage").classList.toggle("zoomed", visible && zoomed);
  if (!upload.swatch) {
    $("stage").replaceChildren(element("p", "", "This file cannot be shown, so it cannot be decided here."));
  } else if (!visible) {
    $("stage").replaceChildren(image(upload.swatch, "blurred", ""), element("p", "", "Press Space or click to show"));
  } else {
    const [first, ...others] = read(pictures[current]);
    $("stage").replaceChildren(image(first, "", "The upload"));
    if (others.length) $("stage").append(element("div", "frames", ...others.map((src) => image(src, "", "A frame"))));
  }
  $("stage").scrollTop = 0;
}

function select(index, show = false) {
  rows[current].removeAttribute("aria-selected");
  rows[index].setAttribute("aria-selected", true);
  [current, shown, zoomed] = [index, show, false];
  update(() => ({ current }));
  drawUpload();
  const list = $("list"), top = listed.indexOf(index) * ROW_HEIGHT; // A row on either side stays in sight.
  list.scrollTop = Math.min(Math.max(list.scrollTop, top + 2 * ROW_HEIGHT - list.clientHeight), top - ROW_HEIGHT);
}

function move(steps) {
  select(listed[Math.min(Math.max(listed.indexOf(current) + steps, 0), listed.length - 1)] ?? current);
}

const withDecision = (index, decision) => state.decisions.slice(0, index) + decision + state.decisions.slice(index + 1);

function decide(decision) {
  if (!uploads[current].swatch) return;
  update(() => ({
    decisions: withDecision(current, decision),
    undo: [...state.undo.slice(-99), [current, state.decisions[current]]],
  }));
  const next = listed.find((index) => index > current && isOpen(index));
  if (decision !== UNDECIDED && next !== undefined) select(next);
}

function undo() {
  restore();
  if (!state.undo.length) return;
  const [index, earlier] = state.undo.at(-1);
  update(() => ({ decisions: withDecision(index, earlier), undo: state.undo.slice(0, -1) }));
  if (!listed.includes(index)) drawList("All");
  select(index);
}

function download() {
  restore();
  const lines = uploads.flatMap(({ record }, index) =>
    state.decisions[index] === UNDECIDED ? [] : `${record.slice(0, -1)}, "label": ${state.decisions[index]}}\n`,
  );
  if (!lines.length) return;
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(element("a"), { href, download: `${page.name}-decisions.jsonl` }).click();
  update(() => ({ downloaded: state.decisions }));
}

function look(show, zoom) {
  [shown, zoomed] = [show, zoom];
  drawUpload();
}

const ACTIONS = {
  block: () => decide(BLOCKED),
  allow: () => decide(ALLOWED),
  clear: () => decide(UNDECIDED),
  undo,
  download,
  stage: () => look(true, (shown || state.unblurred) && !zoomed),
  unblur() {
    update(() => ({ unblurred: !state.unblurred }));
    look(false, false);
  },
};
const KEYS = {
  b: ACTIONS.block, 1: ACTIONS.block, a: ACTIONS.allow, 0: ACTIONS.allow,
  c: ACTIONS.clear, u: undo, d: download, n: ACTIONS.unblur,
  " ": () => look(!shown, false), escape: () => look(false, false), z: () => look(true, !zoomed),
};
const MOVES = { arrowdown: 1, j: 1, arrowup: -1, k: -1, pagedown: 10, pageup: -10, end: Infinity, home: -Infinity };

addEventListener("keydown", (event) => {
  // On a keyboard for another alphabet, a letter's key is known by its place.
  const key = (/^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "")).toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || !(key in MOVES || key in KEYS)) return;
  event.preventDefault();
  if (zoomed && /^(arrow|page)/.test(key)) $("stage").scrollBy(0, (Math.sign(MOVES[key]) * $("stage").clientHeight) / 2);
  else if (key in MOVES) move(MOVES[key]);
  else if (!event.repeat) KEYS[key](); // A key that is held down must not decide about uploads that nobody saw.
});
// A clicked button does not take the focus, or else Enter would press it again.
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
addEventListener("storage", () => {
  restore();
  drawDecisions();
});
addEventListener("beforeunload", (event) => {
  if (!stored && state.decisions !== state.downloaded) event.preventDefault();
});
for (const [id, action] of Object.entries(ACTIONS)) $(id).onclick = action;
for (const name of Object.keys(FILTERS)) {
  $("filters").append(Object.assign(element("button"), { name, onclick: () => drawList(name) }));
}

const order = uploads.some((upload) => upload.doubt !== null)
  ? "The labels that are most likely wrong come first."
  : "Flagged uploads come first, then those with no score.";
const part = page.total > uploads.length ? ` These are the first ${count(uploads.length)} of ${count(page.total)}.` : "";
$("order").textContent = order + part;
document.querySelector("h1").textContent = document.title = page.name === "review" ? "Review" : `Review: ${page.name}`;
document.querySelector("h1").title = `Model ${page.model}`;
restore();
current = state.current;
drawList(countOf(state.filter) ? state.filter : "All");
