"""The self-contained HTML page that `moorage report` writes.

- `facts` collects the page's data from the server. `topology` chooses the levels to draw, `pending` adds why each
  pending pod does not fit, and `headline` says what those pods can use.
- `page` puts that data, as JSON, into `page.html`, together with `style.css` and the scripts.
- The scripts draw the page in the browser: `text.js` (shared helpers), `details.js` (the pop-up for a GPU or node),
  `use.js` (who uses what, and their colours), `map.js` (nodes and GPUs), `domains.js` (racks and wider domains),
  `panels.js` (headline, totals, stranded GPUs, pending pods) and `main.js` (search, start-up).
"""
