"""The language of formulas and filters, from text to plain values. Nothing in it is run as code.

`tokens` and `parser` make a tree. `algebra` multiplies its terms out, `arithmetic` checks what
stands inside a function, and `drafting` joins the two into a formula that is ready to be learned.
"""
