"""A whole HTML page in one file. It has no script, and its policy forbids any outside request."""

from lit_linreg.report.layout import escaped

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem;
  margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.25; margin: 0 0 .3rem; }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem; padding-top: .8rem; border-top: 1px solid #d5dae1; }
h3 { font-size: 1rem; margin: 1.3rem 0 .3rem; }
p, ul { margin: .5rem 0; }
.quiet, figcaption { color: #566170; font-size: .9rem; }
.lead { font-size: 1.15rem; }
.warning { background: #fff4e0; border-left: 4px solid #c77700; padding: .5rem .8rem; }
.warning strong { font-weight: 500; }
.cards { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0; }
.cards div { flex: 1 1 6rem; border: 1px solid #d5dae1; border-radius: 6px; padding: .5rem .8rem; }
.cards b { display: block; font-size: 1.5rem; }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr));
  gap: 1rem 1.5rem; }
figure { margin: 0; }
img { width: 100%; max-width: 800px; height: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums;
  margin: .5rem 0; }
th, td { padding: .15rem .6rem; vertical-align: top; }
th { border-bottom: 1px solid #1c2430; }
td[style*="right"] { white-space: nowrap; }
td:first-child { max-width: 22rem; }
tbody tr:nth-child(even) { background: #f3f5f8; }
@media print {
  body { font-size: 10pt; max-width: none; padding: 0; }
  div { overflow: visible !important; }
  table, .quiet, figcaption { font-size: 8.5pt; }
  tr, figure, .cards { break-inside: avoid; }
  h2, h3 { break-after: avoid; }
}
"""


def html_page(title: str, body: str) -> str:
    """`title` is text, and `body` is HTML."""
    return "\n".join(
        [
            "<!doctype html>",
            '<html lang="en">',
            '<head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            f"<title>{escaped(title)}</title>",
            f"<style>{STYLE}</style></head>",
            f"<body>\n{body}\n</body></html>\n",
        ]
    )
