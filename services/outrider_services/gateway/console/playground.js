// Fills <section id="playground">.
