"""The compiler of formulas and row filters, from the user's text to plain values.

The text is never run as Python code. Start with `compile_formula`, which calls the other steps:

    syntax              splits the text into tokens, and defines the syntax tree
    formula_parser      parses the tokens into a tree
    term_algebra        multiplies out the right side: a * b becomes a + b + a:b
    compile_expression  checks the types in arithmetic and conditions, and compiles them
    compile_formula     assembles a draft `Formula`, whose levels and bases are still to be learned
"""
