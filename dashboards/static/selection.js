// Words for what is pointed at or marked in a timeline.

import { eachBetween } from "./data.js";
import { copyText, element } from "./dom.js";
import { duration } from "./format.js";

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
      const isExact = at === position && lane.starts[index] === start && lane.ends[index] === end;
      if (isExact || (!found && call !== null && lane.calls[index] === call)) found = [lane, index];
    });
  }
  return found;
}

/** The panel under the timeline, whose text can be selected. `panes` are given if ranks can be added. */
export function describeMark(mark, track, run, panes) {
  const owner = run.tracks[mark.track];
  const row = markedRow(mark, track);
  if (!row) return [element("p", {}, element("b", {}, "Marked"), ` ${duration(mark.end - mark.start)} on ${owner.name}.`)];
  const { title, facts } = describeStretch(track, ...row, owner.rank);
  const what = row[0].what[row[1]];
  const pairs = facts.filter(([, value]) => value).map(([name, value]) => element("li", {}, element("span", { className: "quiet" }, `${name} `), value));
  const copy = element("button", { type: "button", onclick: () => copyText(what.fullName, copy) }, "Copy name");
  const heading = element("p", {}, element("b", {}, what.collective ?? title), ` on ${owner.name} `);
  const call = track.calls.get(mark.call);
  const late = run.tracks.findIndex((each) => each.launch === owner.launch && each.rank === call?.last);
  if (panes && late >= 0 && !panes.some((pane) => pane.index === late)) {
    heading.append(element("button", { type: "button", className: "link" }, `Show rank ${call.last}, which came last`));
    heading.lastChild.dataset.add = late;
  }
  if (what.kind === "comm" && !call) heading.append(element("span", { className: "quiet" }, "was not matched across ranks, so its waiting is unknown."));
  return [heading, element("ul", {}, ...pairs), element("p", { className: "full-name" }, element("code", {}, what.fullName), copy)];
}
