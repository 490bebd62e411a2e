"""The compiler of formulas and row filters, from the user's text to plain values.

The text is never run as Python code. Start with `compile_formula`, which calls the other modules.

    formula_parser      parses the text into a syntax tree
    compile_expression  checks the types in arithmetic and conditions, and compiles them
    indicators          reads the arguments of fixest's `i`
    compile_formula     multiplies out the terms, and assembles a draft `Formula`
    other_notations     answers the notation of other programs, where it is not ours
"""
