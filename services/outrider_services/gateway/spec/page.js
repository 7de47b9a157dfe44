// The examples get the address at which the reader reached the server, with any path prefix.
for (const url of document.querySelectorAll(".url")) url.textContent = document.getElementById("console").href;

// A link to an object opens it, and takes the keyboard's focus there.
function reveal(hash) {
  const object = document.getElementById(hash.slice(1));
  if (!object?.matches("details")) return;
  object.open = true;
  object.querySelector("summary").focus();
}

addEventListener("hashchange", () => reveal(location.hash));
addEventListener("click", ({ target }) => target.hash === location.hash && reveal(target.hash));
reveal(location.hash);
