// Show the report of a model's last training.
import { request, say } from "./page.js";

try {
  document.querySelector("iframe").srcdoc = await (await request("status/report", { query: location.search })).text();
} catch (error) {
  say(error.message);
}
