// Fills <section id="warm">.
