// DOM helpers. Strings are always inserted as text nodes, never parsed as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, className = "quiet") =>
  element("button", { type: "button", className, onclick }, label);

/** Like replaceChildren, but existing children stay in place and keep focus and selection. */
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** Runs `change`, then scrolls to the end if the view was at the end before. */
export function keepScrolledToEnd(scroller, change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

export function fitHeight(textarea) {
  textarea.style.height = "";
  if (textarea.value && textarea.scrollHeight) textarea.style.height = `${textarea.scrollHeight}px`;
}

export const isTouch = matchMedia("(pointer: coarse)").matches;

/** Enter submits the form, except with Shift, on a touch keyboard or during IME composition. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** Opens a dialog. It closes if `submit` succeeds, or shows the error and keeps the input. */
export function openDialog(dialog, submit) {
  const form = $("form", dialog);
  const problem = $(".error", form);
  const confirm = $("[type=submit]", form);
  problem.textContent = "";
  form.onclick = (event) => {
    if (event.target.matches(".cancel")) dialog.close();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await submit(form.elements);
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
      problem.scrollIntoView({ block: "center" });
      form.elements[error.field?.split(".").pop()]?.focus();
    } finally {
      confirm.disabled = false;
    }
  };
  dialog.showModal();
}

export function showProblem(error) {
  $("#problem").hidden = !error;
  $("#problem p").textContent = error?.message ?? "";
}
