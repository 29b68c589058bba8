// Keeps a page's filters in its address, so that Back, a reload and a bookmark find them.

/** Fills the named `controls` from the address. Returns a function that reads and records them. */
export function remembered(...controls) {
  const [page, given] = location.hash.split("?");
  const query = new URLSearchParams(given);
  const isBox = (control) => control.type === "checkbox";
  for (const control of controls.filter(({ name }) => query.has(name))) {
    if (isBox(control)) control.checked = true;
    else control.value = query.get(control.name);
  }
  return () => {
    const set = controls.filter((control) => (isBox(control) ? control.checked : control.value));
    const now = new URLSearchParams(set.map(({ name, value }) => [name, value.trim()]));
    const address = (page || "#/") + (now.size ? `?${now}` : "");
    const isHere = (location.hash.split("?")[0] || "#/") === (page || "#/");
    if (isHere && address !== location.hash) history.replaceState(null, "", address);
    return now;
  };
}
