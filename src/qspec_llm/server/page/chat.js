"use strict";
// The conversation, and what each control does to it.
// A question is in one place at a time: in the message box, or in one exchange.

const $ = (id) => document.getElementById(id);
const STORED = "qspec.chat";
const STORED_FIELDS = ["message", "key", "temperature", "limit", "drafts", "tints"];
const NEAR_END_PIXELS = 40;
const REST_FACTOR = 9; // After drawing, the page rests this many times as long.
const FRAME_MILLISECONDS = 16;
const SEEDS = 2 ** 31;

let exchanges = [];
let undoable = []; // How things stood before each New chat or Edit since the last request.
let model; // The one that was picked. A server of one model needs no name.
let lastView = null;
let running = null; // The AbortController of the answer in progress.

// The tab's own storage, so that two tabs do not write over each other.
function save() {
  const fields = STORED_FIELDS.map((id) => [id, $(id)[valueName(id)]]);
  try {
    sessionStorage.setItem(STORED, JSON.stringify({ exchanges, undoable, model, fields }));
    $("unsaved").hidden = true;
  } catch {
    $("unsaved").hidden = false;
  }
}

function restore() {
  try {
    const stored = JSON.parse(sessionStorage.getItem(STORED));
    for (const [id, value] of stored.fields) $(id)[valueName(id)] = value;
    ({ exchanges, undoable, model } = stored);
    drawExchanges();
  } catch {
    [exchanges, undoable] = [[], []]; // Nothing is stored, or nothing that this page wrote.
    drawExchanges();
  }
}

function valueName(id) {
  return $(id).type === "checkbox" ? "checked" : "value";
}

// What the conversation goes on from.
function saidIn({ reply }) {
  return reply?.answers.find((answer) => answer.content.text)?.content.text;
}

function isAnswered({ reply }) {
  return Boolean(reply?.answers.some(isComplete));
}

function latestTry({ reply, attempt }) {
  return attempt ?? reply;
}

// An attempt that has ended becomes the reply, unless that would lose an answer for a part of one.
function settle(exchange) {
  if (exchange.attempt && (!exchange.reply || isWhole(exchange.attempt))) {
    Object.assign(exchange, { reply: exchange.attempt, attempt: null });
  }
}

// A question that the server refused is left out, or it would be refused again with each later one.
function messages() {
  const earlier = exchanges.slice(0, -1).flatMap((exchange) => {
    const [question, content] = [{ role: "user", content: exchange.question }, saidIn(exchange)];
    if (content) return [question, { role: "assistant", content }];
    return exchange.reply.answers[0].refused ? [] : [question];
  });
  return [...earlier, { role: "user", content: exchanges.at(-1).question }];
}

function newSeed() {
  return Math.floor(Math.random() * SEEDS);
}

function toEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

// Keeps the end in view through `change`, unless the reader has scrolled away from it.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) toEnd();
}

function showFigures(answer) {
  for (const [id, text] of Object.entries(figures(answer))) $(id).textContent = text;
}

function showControls() {
  const last = exchanges.at(-1);
  $("empty").hidden = Boolean(last);
  $("send").textContent = running ? "Stop" : "Send";
  $("compare").disabled = Boolean(running) || !(last || $("message").value.trim());
  $("undo").hidden = !undoable.length;
  document.body.classList.toggle("tinted", $("tints").checked);
}

function showActions() {
  $("log").querySelector(".actions")?.remove();
  const last = exchanges.at(-1);
  if (!last || running) return;
  const actions = add($("log"), "div", "actions");
  addButton(actions, "Retry", retry);
  if (!isAnswered(last)) addButton(actions, "Edit", edit);
}

function showAll() {
  showControls();
  showActions();
  showFigures(exchanges.at(-1)?.reply?.answers.at(-1));
}

// Answers the last question anew: once, or with drafts off and then on.
async function run(comparing, seed) {
  const exchange = exchanges.at(-1);
  const fields = {
    model,
    messages: messages(),
    seed,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
  };
  if (!saidIn(exchange) && !isAnswered(exchange)) exchange.reply = null;
  const { answers } = (exchange.attempt = { comparing, seed, answers: [] });
  const control = (running = new AbortController());
  const view = lastView.beginAttempt();
  undoable = [];
  showAll();
  $("message").focus(); // The button that was pressed may be gone.

  for (const draft of comparing ? [false, true] : [$("drafts").checked]) {
    const answer = newAnswer();
    answers.push(answer);
    const shown = view.addAnswer(answer);
    toEnd();
    save();
    await fill(answer, shown, { ...fields, draft }, control.signal);
    if (!isComplete(answer)) break;
  }
  if (running !== control) return; // A new chat has begun.
  running = null;
  settle(exchange);
  following(() => {
    lastView.endAttempt();
    showAll();
  });
  if (answers.at(-1).error || comparing) toEnd();
  save();
}

// However fast tokens come, drawing takes a tenth of the time at most: the model may share the CPU.
async function fill(answer, view, fields, signal) {
  let [timer, restUntil] = [null, 0];
  const draw = () => {
    const start = performance.now();
    timer = null;
    if (signal.aborted) return;
    following(() => view.draw());
    showFigures(answer);
    const end = performance.now();
    restUntil = end + Math.max(REST_FACTOR * (end - start), FRAME_MILLISECONDS);
  };
  try {
    const onChunks = () => (timer ??= setTimeout(draw, restUntil - performance.now()));
    await fetchAnswer(answer, fields, { key: $("key").value.trim(), signal, onChunks });
  } catch (error) {
    if (!signal.aborted) {
      answer.error = `${sentence(error.message)} ${error.advice ?? "Retry."}`;
      answer.refused = Boolean(error.refused);
    }
    if (error.status === UNAUTHORIZED) askForKey(error);
    if (error.param === "model") showModel(); // Models may have been pulled or removed.
  }
  clearTimeout(timer);
  following(() => view.finish());
}

function sentence(text) {
  return text.replace(/^the/, "The").replace(/[^.?!]$/, "$&.");
}

// Moves the message into the conversation, if there is one.
function takeMessage() {
  const question = $("message").value;
  if (!question.trim()) return false;
  $("message").value = "";
  const last = exchanges.at(-1);
  if (last?.question.trim() !== question.trim() || isAnswered(last)) {
    exchanges.push({ question, reply: null, attempt: null });
    lastView = new ExchangeView($("log"), exchanges.at(-1));
  }
  return true;
}

function retry() {
  const { comparing, seed } = latestTry(exchanges.at(-1));
  run(comparing, comparing ? seed : newSeed());
}

// Shows these exchanges and this message in place of the present ones, which Undo brings back.
function replaceChat(shown, message) {
  undoable.push({ exchanges, message: $("message").value, replacedBy: message });
  [exchanges, $("message").value] = [shown, message];
  redraw();
}

function edit() {
  const message = [exchanges.at(-1).question, $("message").value].filter(Boolean).join("\n\n");
  replaceChat(exchanges.slice(0, -1), message);
}

function undo() {
  const before = undoable.pop();
  exchanges = before.exchanges;
  if ($("message").value === before.replacedBy) $("message").value = before.message; // Typing stays.
  redraw();
}

function drawExchanges() {
  $("log").replaceChildren();
  exchanges.forEach(settle); // An attempt may have been cut short by a reload or a new chat.
  lastView = exchanges.map((exchange) => new ExchangeView($("log"), exchange)).at(-1);
}

function redraw() {
  drawExchanges();
  showAll();
  toEnd();
  $("message").focus();
  save();
}

// Says why beside the field, once a key has been tried.
function askForKey(error) {
  $("login").hidden = false;
  $("refusal").hidden = !$("key").value.trim();
  $("refusal").textContent = sentence(error.message);
  $("key").focus();
}

function offerModels(names) {
  const several = names.length > 1;
  if (!names.includes(model)) model = several ? names[0] : undefined;
  $("picker").replaceChildren(...names.map((name) => new Option(name, name, false, name === model)));
  [$("picker").hidden, $("model").hidden] = [!several, several];
  $("model").textContent = $("model").title = names[0] ?? "The server has no models yet.";
}

async function showModel() {
  try {
    const { data } = await (await request("v1/models", $("key").value.trim())).json();
    const chatting = data.filter((entry) => !entry.embedding_only);
    offerModels((chatting.length ? chatting : data).map((entry) => entry.id));
    return true;
  } catch (error) {
    $("model").hidden = false;
    $("model").textContent = $("model").title = sentence(error.message);
    if (error.status === UNAUTHORIZED || !$("login").hidden) askForKey(error);
    return false;
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if (takeMessage()) run(false, newSeed());
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
});
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // A double click would stop what it has just sent.
});
$("compare").addEventListener("click", () => {
  takeMessage();
  run(true, exchanges.at(-1).reply?.seed ?? newSeed());
});
$("clear").addEventListener("click", () => {
  running?.abort();
  running = null;
  if (exchanges.length) replaceChat([], $("message").value);
});
$("picker").addEventListener("change", () => (model = $("picker").value));
$("undo").addEventListener("click", undo);
$("more").addEventListener("click", () => {
  $("more").ariaExpanded = String($("more").ariaExpanded !== "true");
});
$("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!(await showModel())) return;
  $("login").hidden = true;
  $("message").focus();
  const last = exchanges.at(-1);
  if (!running && last && latestTry(last).answers.at(-1).error) retry();
});
document.addEventListener("input", showControls);
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
// Leaving breaks the connection, which must not count as the server's failure.
addEventListener("beforeunload", () => running?.abort());
addEventListener("pagehide", save);

restore();
showAll();
toEnd();
showModel();
