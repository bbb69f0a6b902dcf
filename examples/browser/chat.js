// Sends to a topic over one WebSocket, and reads all that it keeps over another.

const TOPIC = "persistent/public/default/chat";

const join = /** @type {HTMLFormElement} */ (document.getElementById("join"));
const say = /** @type {HTMLFormElement} */ (document.getElementById("say"));
const show = (/** @type {string} */ words) => document.getElementById("status")?.replaceChildren(words);

const toBase64 = (/** @type {string} */ text) => btoa(String.fromCharCode(...new TextEncoder().encode(text)));
const fromBase64 = (/** @type {string} */ text) =>
  new TextDecoder().decode(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)));

/** @type {(kind: string, options: Record<string, string>) => WebSocket} */
function connect(kind, options) {
  const form = new FormData(join);
  const token = String(form.get("token"));
  const query = new URLSearchParams({ ...options, ...(token && { token }) });
  const socket = new WebSocket(`${form.get("broker")}/ws/v2/${kind}/${TOPIC}?${query}`);
  socket.onclose = ({ reason }) => {
    show(
      `Not connected: ${reason || "check the address, the token and the broker's --allowed-origin"}. Reload to try again.`,
    );
    say.hidden = true;
  };
  return socket;
}

join.onsubmit = (event) => {
  event.preventDefault();
  const [reader, producer] = [connect("reader", { messageId: "earliest" }), connect("producer", {})];
  join.hidden = true;

  reader.onmessage = ({ data }) => {
    const { messageId, payload } = JSON.parse(data);
    const item = Object.assign(document.createElement("li"), { textContent: fromBase64(payload) });
    document.getElementById("messages")?.append(item);
    // The broker sends more as these come back.
    reader.send(JSON.stringify({ messageId }));
  };

  producer.onopen = () => say.removeAttribute("hidden");
  producer.onmessage = ({ data }) => show(JSON.parse(data).errorMsg ?? "Stored.");
  say.onsubmit = (event) => {
    event.preventDefault();
    producer.send(JSON.stringify({ payload: toBase64(String(new FormData(say).get("text"))) }));
    say.reset();
  };
};
