// A timeline's state as the part of the address after "#". Only numbers are ever read from it.

/** The view's name, and what follows its "?". */
export function readAddress() {
  const [view, query = ""] = location.hash.slice(1).split("?");
  return { view, query };
}

export function queryOf({ panes, origin, zoom, mark, fix, move, path }, runs, joint) {
  const owners = panes.map(({ side, track }) => runs[side].tracks[track]);
  const shared = (values) => (joint ? values.slice(0, 1) : values);
  const hasSeveralGpus = owners.some((owner) => owner.name.includes("GPU"));
  const fields = {
    side: joint ? null : panes.map((pane) => pane.side),
    launch: shared(owners.map((owner) => owner.launch)),
    rank: owners.map((owner) => owner.rank),
    gpu: hasSeveralGpus ? owners.map((owner) => owner.device) : null,
    step: shared(panes.map((pane) => pane.step ?? "all")),
    origin: origin && [origin.track, origin.time],
    zoom: zoom.map(Math.round),
    mark: mark && [mark.side, mark.track, mark.start, mark.end],
    call: mark?.call,
    lane: mark?.lane,
    fix,
    move,
    path: path ? null : 0,
  };
  const given = Object.entries(fields).filter(([, value]) => value !== null && value !== undefined);
  return given.map(([name, value]) => `${name}=${value}`).join("&");
}

/** Null if the query names no timeline of this page. Any other part that is wrong is left out. */
export function stateOf(query, runs, ownSide) {
  const given = new URLSearchParams(query);
  const numbers = (name) =>
    (given.get(name)?.split(",") ?? []).map((text) => (/^-?\d{1,16}$/.test(text) ? Number(text) : null));
  const of = (name, at) => numbers(name).at(Math.min(at, numbers(name).length - 1)) ?? null;
  const panes = numbers("rank").slice(0, 16).map((rank, at) => {
    const side = ownSide ?? of("side", at);
    const fits = (each) =>
      each.rank === rank && each.launch === (of("launch", at) ?? each.launch) && each.device === (of("gpu", at) ?? each.device);
    return { side, track: runs[side]?.tracks.findIndex(fits) ?? -1, step: given.has("step") ? of("step", at) : undefined };
  });
  if (!panes.length || panes.some((pane) => pane.track < 0)) return null;
  const [from = null, to = null] = numbers("zoom");
  const [side, track, start = null, end = null] = numbers("mark");
  const isMark = runs[side]?.tracks[track] && start !== null && end !== null && start <= end;
  const [originTrack, time = null] = numbers("origin");
  return {
    panes,
    origin: runs[ownSide]?.tracks[originTrack] && time !== null ? { track: originTrack, time } : null,
    zoom: from !== null && to !== null && from < to ? [from, to] : null,
    mark: isMark ? { side, track, start, end, call: of("call", 0), lane: of("lane", 0) } : null,
    fix: of("fix", 0),
    move: of("move", 0),
    path: of("path", 0) !== 0,
  };
}
