"use strict";
// Markdown that grows at its end, with each stretch of text tinted by its source.
// A finished line is drawn once, so the cost of a frame does not grow with the answer.

// All text enters the page here, and only as text.
function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

function addButton(parent, label, action) {
  const button = add(parent, "button", "", label);
  button.addEventListener("click", () => action(button));
  return button;
}

const LONGEST_LINE = 2000; // A longer one is drawn in parts.
const DEEPEST_LIST = 8;
const COPIED_MILLISECONDS = 1500;
const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^\s{0,3}(#{1,6})\s+/;
const RULE = /^\s{0,3}([-*_])(\s*\1){2,}\s*$/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])[ \t]+/;
const QUOTE = /^\s{0,3}> ?/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const CELL = /(?:\\.|[^|\\])+/g;
// A star or an underscore inside a word, as in 2*3*4 or a_b_c, is only that.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.*?[^`])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]+)\]\((?<address>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
    /(?<url>https?:\/\/[^\s<>()[\]`*"]*[\w/])/,
    /(?<!\w)\*\*(?<strong>[^\s*].*?|\*[^\s*].*?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].*?)(?<![\s*_])\k<mark>(?![\w*])/,
    /~~(?<del>\S.*?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gd",
);

// Text, and for each stretch of it the offset where it ends and its source.
function newText() {
  return { text: "", ends: [], sources: [] };
}

function extendText(tinted, text, source) {
  if (!text) return;
  tinted.text += text;
  if (tinted.ends.length && tinted.sources.at(-1) === source) tinted.ends.pop();
  else tinted.sources.push(source);
  tinted.ends.push(tinted.text.length);
}

class MarkdownView {
  #root;
  #tinted;
  #seen = 0; // How much of the text has been drawn.
  #settled = 0; // How much of it is in lines that are drawn for good.
  #open = { lists: [] }; // The blocks that the next line may continue.
  #unsettled = []; // The elements of the last line, which is drawn anew as it grows.

  constructor(root, tinted) {
    root.classList.add("markdown");
    this.#root = root;
    this.#tinted = tinted;
  }

  draw() {
    const { text } = this.#tinted;
    if (text.length === this.#seen) return;
    this.#seen = text.length;
    for (const element of this.#unsettled) element.remove();
    for (let end; (end = this.#lineEnd(text)); this.#settled = end) {
      this.#open = { ...this.#line(this.#settled, end, true), midLine: text[end - 1] !== "\n" };
    }
    this.#unsettled = [];
    if (this.#settled < text.length) this.#line(this.#settled, text.length, false);
  }

  // Of the next line, or 0 if it is not finished.
  #lineEnd(text) {
    const ahead = text.slice(this.#settled, this.#settled + LONGEST_LINE);
    let length = ahead.indexOf("\n") + 1;
    if (!length && ahead.length === LONGEST_LINE) {
      length = ahead.lastIndexOf(" ") + 1 || ahead.replace(/[\ud800-\udbff]$/, "").length;
    }
    return length && this.#settled + length;
  }

  #add(parent, tag, className) {
    const element = add(parent, tag, className);
    this.#unsettled.push(element);
    return element;
  }

  // Draws one line, and returns the blocks that are open after it.
  #line(start, end, finished) {
    const open = this.#open;
    const line = this.#tinted.text.slice(start, end);
    if (open.fence) return this.#codeLine(line, start, end);
    if (open.midLine && open.paragraph) return this.#paragraphLine(open, start, end);
    if (!line.trim()) return { lists: open.lists };
    if (open.table && line.includes("|")) {
      this.#row(open.table, "td", start, end);
      return open;
    }
    if (finished && open.last?.hasBar && TABLE_RULE.test(line)) return this.#table(open);

    const indent = line.search(/\S/);
    const item = !RULE.test(line) && ITEM.exec(line);
    if (item) return this.#item(item, start, end);
    const lists = open.lists.filter((list) => list.indent < indent);
    const parent = lists.at(-1)?.item ?? this.#root;
    let found;
    if ((found = FENCE.exec(line))) return { lists, fence: this.#fence(parent, found) };
    if (RULE.test(line)) {
      this.#add(parent, "hr");
      return { lists };
    }
    if ((found = HEADING.exec(line))) {
      // The page's own headings are the first two levels.
      const heading = this.#add(parent, `h${Math.min(found[1].length + 2, 6)}`);
      this.#inline(heading, start + found[0].length, end);
      return { lists };
    }
    if ((found = QUOTE.exec(line))) {
      const quote = open.quote ?? this.#add(parent, "blockquote");
      return this.#paragraphLine({ lists, quote, paragraph: quote }, start + found[0].length, end);
    }
    const goesOn = open.paragraph && !open.quote && lists.length === open.lists.length;
    const paragraph = goesOn ? open.paragraph : this.#add(parent, "p");
    return this.#paragraphLine({ lists, paragraph }, lists.length ? start + indent : start, end);
  }

  #paragraphLine(open, start, end) {
    const element = this.#add(open.paragraph, "span", "line");
    this.#inline(element, start, end);
    return { ...open, last: { element, start, end, hasBar: element.textContent.includes("|") } };
  }

  #item([marker, spaces, bullet], start, end) {
    const indent = spaces.length;
    const tag = /\d/.test(bullet) ? "ol" : "ul";
    const outer = this.#open.lists.filter((list) => list.indent < indent).slice(0, DEEPEST_LIST);
    let list = this.#open.lists[outer.length]?.list;
    if (list?.localName !== tag) list = this.#add(outer.at(-1)?.item ?? this.#root, tag);
    const item = this.#add(list, "li");
    if (tag === "ol") item.value = parseInt(bullet);
    const open = { lists: [...outer, { list, item, indent }], paragraph: this.#add(item, "p") };
    return this.#paragraphLine(open, start + marker.length, end);
  }

  #fence(parent, [, spaces, marks, language]) {
    const block = this.#add(parent, "div", "code");
    const bar = add(block, "div");
    add(bar, "span", "grow faint", language);
    const pre = add(block, "pre");
    pre.tabIndex = 0; // So that the keyboard can scroll it.
    const code = add(pre, "code");
    addButton(bar, "Copy", (button) => copy(code, button));
    return { code, indent: spaces.length, closing: new RegExp(`^\\s*${marks}+\\s*$`) };
  }

  #codeLine(line, start, end) {
    const { fence, lists, midLine } = this.#open;
    if (!midLine && fence.closing.test(line)) return { lists };
    const indent = midLine ? 0 : Math.min(fence.indent, line.search(/[^ \t]|$/));
    this.#text(this.#add(fence.code, "span", "line"), start + indent, end);
    return { fence, lists };
  }

  // Only its second line shows that the one before was a table's head.
  #table({ lists, last, paragraph }) {
    last.element.remove();
    const table = add(add(paragraph.parentElement, "div", "table"), "table");
    if (!paragraph.firstChild) paragraph.remove();
    this.#row(table, "th", last.start, last.end);
    return { lists, table };
  }

  #row(table, tag, start, end) {
    const row = this.#add(table, "tr");
    const line = this.#tinted.text.slice(start, end).trimEnd();
    for (const { 0: cell, index } of line.matchAll(CELL)) {
      if (index === 0 && !cell.trim()) continue; // The indentation before the first bar.
      this.#inline(add(row, tag), start + index, start + index + cell.length);
    }
  }

  #inline(parent, start, end) {
    let at = start;
    for (const found of this.#tinted.text.slice(start, end).matchAll(INLINE)) {
      this.#text(parent, at, start + found.index);
      at = start + found.index + found[0].length;
      const { groups } = found;
      const place = (name) => found.indices.groups[name].map((offset) => start + offset);
      if (groups.escaped) this.#text(parent, ...place("escaped"));
      else if (groups.code) this.#text(add(parent, "code"), ...place("code"));
      else if (groups.url) this.#text(addLink(parent, groups.url), ...place("url"));
      else if (groups.label) this.#inline(addLink(parent, groups.address), ...place("label"));
      else {
        const tag = ["strong", "em", "del"].find((name) => groups[name]);
        this.#inline(add(parent, tag), ...place(tag));
      }
    }
    this.#text(parent, at, end);
  }

  #text(parent, start, end) {
    const { text, ends, sources } = this.#tinted;
    let [stretch, high] = [0, ends.length];
    while (stretch < high) {
      const middle = (stretch + high) >> 1;
      if (ends[middle] > start) high = middle;
      else stretch = middle + 1;
    }
    for (; start < end; start = ends[stretch++]) {
      add(parent, "span", sources[stretch] ?? "", text.slice(start, Math.min(end, ends[stretch])));
    }
  }
}

// An image is a link too, so that showing an answer fetches nothing.
function addLink(parent, href) {
  return Object.assign(add(parent, "a"), { href, title: href, target: "_blank", rel: "noreferrer" });
}

async function copy(code, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers keep that clipboard from a page that is reached by plain HTTP over a network.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
}
