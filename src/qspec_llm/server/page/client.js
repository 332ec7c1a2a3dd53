"use strict";
// Talks to the server. Nothing here draws, so the speed that it measures is the server's.

const UNAUTHORIZED = 401;
const TOO_LARGE = 413;
const BUSY = 429;
const REFUSALS = [400, TOO_LARGE];

// `message` says what went wrong, and `advice` how to go on.
class Failure extends Error {
  constructor(message, advice, status) {
    super(message);
    Object.assign(this, { advice, status });
  }

  // Whether the server would not take this question, so that sending it again is of no use.
  get refused() {
    return REFUSALS.includes(this.status) && this.param !== "model";
  }

  static of(error, status) {
    const message = error?.message ?? `The server answered ${status}`;
    let advice = "Retry, and see the server's log if it fails again.";
    if (status === UNAUTHORIZED) advice = "Enter the key below.";
    else if (status === BUSY) advice = "Retry in a moment.";
    else if (error?.param === "model") advice = "Choose a model above, and retry.";
    else if (error?.code === "context_length_exceeded" || status === TOO_LARGE) {
      advice = "Edit the question, ask a shorter one, or start a new chat.";
    } else if (status < 500) advice = "Change the settings and retry, or edit the question.";
    return Object.assign(new Failure(message, advice, status), { param: error?.param });
  }
}

function unreachable(message) {
  return new Failure(message, "Check that the server is running, then retry.");
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (/[^ -~]/.test(key)) {
    throw Failure.of({ message: "The API key has a character that cannot be sent" }, UNAUTHORIZED);
  }
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw unreachable("The server cannot be reached");
  });
  if (response.ok) return response;
  throw Failure.of((await response.json().catch(() => null))?.error, response.status);
}

// Yields the chunks that arrived together.
async function* arrivals(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw unreachable("The connection broke before the answer's end");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:")).map((l) => l.slice(5).trim());
    yield events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    if (events.includes("[DONE]")) return;
  }
}

// Plain data, so that it can be stored. It counts as stopped until it is known to have ended.
function newAnswer() {
  return {
    reasoning: newText(),
    content: newText(),
    ids: [],
    speed: null,
    accepted: 0,
    drafted: 0,
    ending: "stopped",
    error: null,
    refused: false,
  };
}

// Fills `answer` as the server writes it. Throws a Failure, also if `signal` stops it.
async function fetchAnswer(answer, fields, { key, signal, onChunks }) {
  const body = JSON.stringify({
    ...fields,
    stream: true,
    stream_options: { continuous_usage_stats: true },
    return_token_ids: true,
    return_token_sources: true,
  });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  let first; // The clock starts with the first tokens, so prefill does not count.
  for await (const chunks of arrivals(response)) {
    const [now, before] = [performance.now(), answer.ids.length];
    for (const chunk of chunks) takeChunk(answer, chunk);
    const count = answer.ids.length;
    if (count > before) {
      first ??= { now, count };
      if (now > first.now) answer.speed = (1000 * (count - first.count)) / (now - first.now);
    }
    onChunks();
  }
}

function takeChunk(answer, { error, choices, usage }) {
  if (error) throw Failure.of(error);
  for (const { delta, token_ids: ids, token_sources: sources, finish_reason: reason } of choices) {
    extendText(answer.reasoning, delta.reasoning, sources?.[0]);
    extendText(answer.content, delta.content, sources?.[0]);
    answer.ids.push(...(ids ?? []));
    if (reason) answer.ending = reason;
  }
  const details = usage?.completion_tokens_details;
  if (details) {
    answer.accepted = details.accepted_prediction_tokens;
    answer.drafted = answer.accepted + details.rejected_prediction_tokens;
  }
}
