// Conveniences only: every page works without this script.

const all = (selector) => [...document.querySelectorAll(selector)];

document.addEventListener("click", async (event) => {
  const { confirm: question, copy } = event.target.dataset;
  if (question && !confirm(question)) event.preventDefault();
  if (copy) {
    const source = document.getElementById(copy);
    getSelection().selectAllChildren(source);
    await navigator.clipboard.writeText(source.textContent);
    event.target.textContent = "Copied";
  }
});

function followTicks(event) {
  const boxes = all('input[type="checkbox"][name="id"]');
  if (event?.target.matches("[data-tick-all]")) {
    for (const box of boxes) box.checked = event.target.checked;
  }
  for (const button of all("[data-needs-ticks]")) button.disabled = !boxes.some((box) => box.checked);
}
document.addEventListener("change", followTicks);
followTicks();

// So that reloading the answer to a form neither repeats it nor shows a secret again.
const address = document.querySelector("[data-address]")?.dataset.address;
if (address) history.replaceState(null, "", address);

// The demo's link carries its token in the fragment, which is never sent to a server.
const signIn = document.querySelector(".sign-in");
const token = new URLSearchParams(location.hash.slice(1)).get("token");
if (signIn && token) {
  history.replaceState(null, "", location.pathname);
  signIn.elements.token.value = token;
  signIn.submit();
}

async function refresh() {
  const live = document.getElementById("live");
  try {
    if (document.hidden || !getSelection().isCollapsed || live.contains(document.activeElement)) return;
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok) live.replaceWith(page.getElementById("live"));
    else live.classList.add("stale");
  } catch {
    live.classList.add("stale");
  } finally {
    setTimeout(refresh, 3000);
  }
}
if (document.getElementById("live")) setTimeout(refresh, 3000);
