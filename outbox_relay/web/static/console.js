// Conveniences. But for a link with a token, every page works without this script.

const all = (selector) => [...document.querySelectorAll(selector)];

document.addEventListener("click", async (event) => {
  const source = document.getElementById(event.target.dataset.copy);
  if (!source) return;
  getSelection().selectAllChildren(source);
  await navigator.clipboard?.writeText(source.textContent);
  event.target.textContent = navigator.clipboard ? "Copied" : "Selected";
});

function followTicks(event) {
  const boxes = all("[data-tick]");
  if (event.target.dataset?.tickAll !== undefined) {
    for (const box of boxes) box.checked = event.target.checked;
  }
  for (const button of all("[data-needs-ticks]")) button.disabled = !boxes.some((box) => box.checked);
}
document.addEventListener("change", followTicks);
addEventListener("pageshow", (event) => setTimeout(followTicks, 0, event)); // once ticks are restored

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.target.type !== "checkbox") return;
  event.preventDefault(); // it would send the form
  event.target.click();
});

// A page that Back has brought out of memory is a new chance to send its forms.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const field of all('[name="once"]')) field.value = Math.random();
});

// So that a reload shows neither an old message nor a secret again.
const address = new URL(location);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}

// A link carries its token in the fragment, which is never sent to a server or kept in its log.
function signInByLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  const form = Object.assign(document.createElement("form"), { method: "post", hidden: true });
  form.action = `${document.body.dataset.root}sign-in`;
  form.append(Object.assign(document.createElement("input"), { name: "token", value: token }));
  document.body.replaceChildren(form); // what is on the page may be another customer's
  form.submit();
}
addEventListener("hashchange", signInByLink);
signInByLink();
