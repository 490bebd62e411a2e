"""The ways to show a fit's `Results`: as text, as files, as figures and in TensorBoard.

Read summary.py first. It builds the summary from the paragraphs and tables of markup.py, so that
the terminal, a notebook and report.html (html.py) all show the same content. page.py lays out an
HTML page for a phone, a screen and paper. documents.py writes the JSON and CSV files,
coefficient_file.py a wide fit's Parquet file, and plots/ draws the figures.
finished_runs.py reads runs back from their folders, results_fields.py checks what it reads, and
comparison.py sets the runs side by side.
"""
