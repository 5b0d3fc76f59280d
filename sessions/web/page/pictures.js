// Pictures: showing stored ones, and adding those that are pasted or dropped.

import * as actions from "./actions.js";
import * as api from "./api.js";
import { opened } from "./conversation.js";
import { $, element } from "./dom.js";

/** An image's own request would carry no API key, so the file is fetched. */
export function pictureNode({ id, width, height }) {
  const image = element("img", { alt: "A picture", width, height });
  image.onload = () => URL.revokeObjectURL(image.src);
  api.call("GET", `pictures/${id}`, { read: (response) => response.blob() }).then(
    (file) => (image.src = URL.createObjectURL(file)),
    () => {}, // Its turn is still running, or its message has gone.
  );
  return image;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/** They become a message at once, so the model looks at them while the user types. */
function add(event, transfer) {
  const files = [...transfer.files];
  if (!files.length || !opened?.details || $("dialog[open]")) return;
  event.preventDefault();
  actions.attempt(opened, async (conversation) =>
    actions.addPictures(conversation, await Promise.all(files.map(dataUrl))),
  );
}

// A spreadsheet puts a picture of its cells beside their text.
$("#query").onpaste = (event) =>
  void (event.clipboardData.getData("text/plain") || add(event, event.clipboardData));
$("#chat-pane").ondrop = (event) => add(event, event.dataTransfer);
$("#chat-pane").ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
