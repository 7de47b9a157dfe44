import { byId } from "./dom.js";
import { keyForm } from "./keys.js";

byId("login").append(keyForm("admin"));
