// Words for what is pointed at or marked in a timeline.

import { eachBetween } from "./data.js";
import { copyText, element } from "./dom.js";
import { duration } from "./format.js";

const MOST_NAMES = 3;

export function waitingText({ wait, transfer, last }, rank) {
  const waited = wait ? `waits ${duration(wait)} for rank ${last}` : last === rank ? "arrives last" : "does not wait";
  return `rank ${rank} ${waited}; transfer ${duration(transfer)}`;
}

/** One of a lane, of the exposed time or of the critical path, as a tooltip shows it. */
export function describeStretch(track, stretches, index, rank) {
  const time = ["Duration", duration(stretches.ends[index] - stretches.starts[index])];
  if (stretches === track.exposed) return { title: "Exposed: communication with no compute beside it", facts: [time] };
  if (stretches === track.path) {
    const { kinds, labels, from } = stretches;
    const facts = [["Label or range", labels[index]], ["Comes from", from[index] !== null && `rank ${from[index]}`], time];
    return { title: `Critical path: ${kinds[index]}`, facts };
  }
  const what = stretches.what[index];
  const call = track.calls.get(stretches.calls[index]);
  return {
    title: what.shortName,
    facts: [
      ["Label", what.label],
      ["Task", what.task],
      ["Collective", what.collective],
      ["Size", what.size],
      ["Waiting", call && (call.wait ? `${duration(call.wait)} for rank ${call.last}` : call.last === rank ? "none: it came last" : "none")],
      ["Transfer", call && duration(call.transfer)],
      ["Exposed", what.kind === "comm" && duration(stretches.exposed[index])],
      time,
      ["Stream", stretches.name],
    ],
    footer: what.fullName === what.shortName ? null : what.fullName,
  };
}

/** The lane and the index of the marked kernel, or of the marked call's first. */
function markedRow({ start, end, call, lane: position }, track) {
  let found = null;
  for (const [at, lane] of track.lanes.entries()) {
    eachBetween(lane, start, end, (index) => {
      const isExact = (position ?? at) === at && lane.starts[index] === start && lane.ends[index] === end;
      if (isExact || (!found && call !== null && lane.calls[index] === call)) found = [lane, index];
    });
  }
  return found;
}

function actionButton(text, dataset) {
  const button = element("button", { type: "button", className: "link" }, text);
  Object.assign(button.dataset, dataset);
  return button;
}

/** What the page's links to this very stretch say of it. */
export function linkedAs(mark, view) {
  const isSame = (link) => ["track", "start", "end"].every((key) => link.mark?.[key] === mark[key]);
  const links = [...view.querySelectorAll("[data-what]")].filter((each) => isSame(JSON.parse(each.dataset.jump)));
  return [...new Set(links.map((each) => each.dataset.what))];
}

/** A title and facts for a mark that is no single kernel or call. */
function describeTime({ start, end }, track, rank) {
  for (const stretches of [track.exposed, track.path].filter(Boolean)) {
    const at = stretches.starts.indexOf(start);
    if (at >= 0 && stretches.ends[at] === end) return describeStretch(track, stretches, at, rank);
  }
  const names = new Set();
  for (const lane of track.lanes) eachBetween(lane, start + 1, end - 1, (at) => names.add(lane.what[at].collective ?? lane.what[at].shortName));
  const running = [...names].slice(0, MOST_NAMES).join(", ") + (names.size > MOST_NAMES ? ", …" : "");
  return { title: names.size ? "Marked time" : "Idle time", facts: [["Running", running], ["Duration", duration(end - start)]] };
}

/** The panel while nothing of the mark can be seen. */
function describeAbsent(mark, run, panes) {
  const { name } = run.tracks[mark.track];
  const isShown = panes.some((pane) => pane.mark && !pane.mark.isElsewhere);
  const action = isShown ? actionButton("Go to it", { action: "mark" }) : actionButton(`Show ${name}`, { action: "owner" });
  return [element("p", {}, isShown ? "The mark is out of view. " : `The mark is on ${name}, which is not shown. `, action)];
}

/** The panel under the timeline, for the mark as `pane` has it. `panes` are given if ranks can be added. */
function describeMark(mark, pane, panes, view) {
  const { owner, track, run } = pane;
  const own = pane.index === mark.track ? mark : { ...pane.mark, call: mark.call, lane: null };
  const row = markedRow(own, track);
  const { title, facts } = row ? describeStretch(track, ...row, owner.rank) : describeTime(own, track, owner.rank);
  const what = row?.[0].what[row[1]];
  const start = row ? row[0].starts[row[1]] : own.start;
  const starts = [["Starts at", duration(start - pane.zero)], ["Marked from", start !== own.start && duration(own.start - pane.zero)]];
  const pairs = [...facts, ...starts].filter(([, value]) => value).map(([name, value]) => element("li", {}, element("span", { className: "quiet" }, `${name} `), value));
  const heading = element("p", {}, element("b", {}, what?.collective ?? title), ` on ${owner.name} `);
  const said = linkedAs(mark, view).map((text) => element("p", { className: "linked" }, text));
  const parts = [heading, ...said, element("ul", {}, ...pairs)];
  if (!what) return parts;
  const call = track.calls.get(row[0].calls[row[1]]);
  const late = run.tracks.findIndex((each) => each.launch === owner.launch && each.rank === call?.last);
  if (panes && late >= 0 && !panes.some((each) => each.index === late)) {
    heading.append(actionButton(`Show rank ${call.last}, which came last`, { add: late }));
  }
  if (what.kind === "comm" && !call) heading.append(element("span", { className: "quiet" }, "was not matched across ranks, so its waiting is unknown."));
  const copy = element("button", { type: "button", onclick: () => copyText(what.fullName, copy) }, "Copy name");
  return [...parts, element("p", { className: "full-name" }, element("code", {}, what.fullName), copy)];
}

/** The panel under a timeline. It tells of the mark as a pane in view has it. */
export class Details {
  constructor(root, joint) {
    Object.assign(this, { root, joint, mark: null, place: null });
  }

  /** The text is left alone while it holds, so that it can be selected and copied. */
  follow(mark, panes, runs) {
    const showing = panes.filter((pane) => mark && pane.showsItsMark && !pane.mark.isElsewhere);
    const pane = showing.find((each) => each.index === mark.track) ?? showing[0];
    const place = `${panes.map((each) => each.index)} ${pane?.index} ${pane?.zero}`;
    if (mark === this.mark && place === this.place) return;
    Object.assign(this, { mark, place });
    this.root.hidden = !mark;
    if (!mark) this.root.replaceChildren();
    else if (pane) this.root.replaceChildren(...describeMark(mark, pane, this.joint && panes, this.root.closest(".view")));
    else this.root.replaceChildren(...describeAbsent(mark, runs[mark.side], panes));
  }
}
