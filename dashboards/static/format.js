// Numbers that only arise in the browser, written as overlaptrace/support/text.py writes them.

const TIME_UNITS = ["ns", "µs", "ms", "s"];

/** Like toFixed, but an exact tie goes to the even digit, as in Python. */
function fixed(value, decimals) {
  const tie = Math.abs(value * 2 ** (decimals + 1)) % 2 === 1;
  const scale = 10 ** decimals;
  const text = (tie ? (2 * Math.round((value * scale) / 2)) / scale : value).toFixed(decimals);
  return Number(text) ? text : text.replace("-", "");
}

/** The unit that suits a time, and its length in nanoseconds. */
export function timeUnit(ns) {
  let position = 0;
  while (Math.abs(ns) >= 999.5 * 1000 ** position && position < TIME_UNITS.length - 1) position++;
  return { name: TIME_UNITS[position], scale: 1000 ** position };
}

export function duration(ns) {
  if (ns === null) return "n/a";
  const unit = timeUnit(ns);
  let value = ns;
  for (let scale = unit.scale; scale > 1; scale /= 1000) value /= 1000;
  const size = Math.abs(value);
  const decimals = unit.scale === 1 || size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2;
  return `${fixed(value, decimals)} ${unit.name}`;
}

export function percent(value) {
  return value === null ? "n/a" : `${fixed(value, 2)} %`;
}

export function overlapOf(hidden, exposed) {
  return hidden + exposed ? (100 * hidden) / (hidden + exposed) : null;
}
