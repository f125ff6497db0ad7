// Unpacks what packing.py and tracks.py stored. A track is unpacked when it is first shown.

const unpackedTracks = new Map();

export async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const inflated = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(inflated).json();
}

/** With a `fix`, the step that is predicted for it. */
export function loadTrack(side, index, fix) {
  const id = fix === undefined ? `track-${side}-${index}` : `replay-${side}-${fix}-${index}`;
  if (!unpackedTracks.has(id)) unpackedTracks.set(id, unpack(id).then(expandTrack));
  return unpackedTracks.get(id);
}

function expandTrack({ start, end, steps, path, ...track }) {
  const descriptions = track.descriptions.map(([kind, name, label, task, collective, size]) => {
    const [shortName, fullName] = track.names[name];
    return { kind, shortName, fullName, label, task, collective, size };
  });
  const calls = expandCalls(track.calls);
  return {
    start,
    end,
    steps,
    calls,
    kept: expandStretches(track.kept),
    exposed: expandStretches(track.exposed),
    path: path && { ...path, labels: path.labels.map((at) => path.names[at]), ...expandStretches(path) },
    lanes: track.lanes.map((lane) => {
      const { starts, ends } = expandStretches(lane);
      const waitedUntil = (at) => {
        const call = calls.get(lane.calls[at]);
        return call ? Math.max(Math.min(call.start + call.wait, ends[at]), starts[at]) : starts[at];
      };
      const waiting = { starts, ends: starts.map((_, at) => waitedUntil(at)) };
      return { ...lane, what: lane.what.map((index) => descriptions[index]), starts, ends, waiting };
    }),
  };
}

/** The matched calls by their id, which they share with the other ranks'. */
function expandCalls({ ids, waits, transfers, last, ...calls }) {
  const { starts, ends } = expandStretches(calls);
  const call = (at) => ({ start: starts[at], end: ends[at], wait: waits[at], transfer: transfers[at], last: last[at] });
  return new Map(ids.map((id, at) => [id, call(at)]));
}

function expandStretches({ advances, lengths }) {
  let time = 0;
  const starts = Float64Array.from(advances, (advance) => (time += advance));
  return { starts, ends: starts.map((start, index) => start + lengths[index]) };
}

/** Calls `visit` with the index of each of the sorted, disjoint stretches that touch from..to. */
export function eachBetween({ starts, ends }, from, to, visit) {
  let [low, high] = [0, ends.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (ends[middle] < from) low = middle + 1;
    else high = middle;
  }
  for (let index = low; index < starts.length && starts[index] <= to; index++) visit(index);
}
