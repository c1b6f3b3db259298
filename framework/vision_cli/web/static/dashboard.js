// The pages work without this file, except that they then need reloading and take no dropped photo.

// While something is under way, fetch the page again and swap in the parts that changed.
async function refresh() {
  if (!document.querySelector("[data-live]")) return;
  try {
    if (!document.hidden) {
      const response = await fetch(location.href);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      if (response.ok && !fresh.querySelector("[data-live]") && document.querySelector("#log")) return location.reload();
      for (const part of response.ok ? document.querySelectorAll("[data-live]") : []) await swap(part, fresh.getElementById(part.id));
    }
  } catch {
    // The server may be restarting.
  }
  setTimeout(refresh, 1500);
}

async function swap(part, fresh) {
  if (!fresh || fresh.innerHTML === (part.served ?? part.innerHTML)) return;
  const load = (image) => Object.assign(new Image(), { src: image.getAttribute("src") }).decode();
  await Promise.allSettled([...fresh.querySelectorAll("img")].map(load));
  const ticked = [...part.querySelectorAll("input:checked")].map((box) => box.value);
  const atEnd = part.scrollTop + part.clientHeight >= part.scrollHeight - 4;
  part.innerHTML = part.served = fresh.innerHTML;
  for (const box of part.querySelectorAll("input")) box.checked = ticked.includes(box.value);
  if (atEnd) part.scrollTop = part.scrollHeight;
}

async function predict(drop, file) {
  const answer = document.getElementById("answer");
  const body = new FormData();
  body.append("file", file);
  answer.textContent = "Looking…";
  try {
    const response = await fetch(drop.dataset.action, { method: "POST", body });
    const json = response.headers.get("content-type").includes("json");
    if (json) answer.textContent = (await response.json()).detail;
    else answer.innerHTML = await response.text();
  } catch {
    answer.textContent = "The photo could not be sent. It may be too large, or the server may have stopped.";
  }
}

const drop = document.querySelector(".drop");
if (drop) {
  drop.addEventListener("change", (event) => event.target.files[0] && predict(drop, event.target.files[0]));
  drop.addEventListener("dragleave", () => drop.classList.remove("over"));
  drop.addEventListener("dragover", (event) => {
    event.preventDefault();
    drop.classList.add("over");
  });
  drop.addEventListener("drop", (event) => {
    event.preventDefault();
    drop.classList.remove("over");
    if (event.dataTransfer.files[0]) predict(drop, event.dataTransfer.files[0]);
  });
}

document.addEventListener("submit", (event) => {
  if (event.target.dataset.confirm && !confirm(event.target.dataset.confirm)) event.preventDefault();
});
const log = document.getElementById("log");
if (log) log.scrollTop = log.scrollHeight;
setTimeout(refresh, 1500);
