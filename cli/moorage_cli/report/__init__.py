"""The self-contained HTML page that `moorage report` writes.

- `facts` collects the page's data from the server, and `pending` adds why each pending pod does not fit.
- `page` puts that data, as JSON, into `page.html`, together with `style.css` and the scripts.
- The scripts draw the page in the browser: `text.js` (shared helpers), `details.js` (the pop-up for a GPU or node),
  `map.js` (racks, nodes and GPUs), `panels.js` (totals, stranded GPUs, pending pods) and `main.js` (search, start-up).
"""
