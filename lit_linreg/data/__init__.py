"""The DataModules, which give Lightning's Trainer its batches.

Read `synthetic.py` first: it makes x and y = 2x + 1. `boston.py` reads a real table. Both inherit
Lightning's hooks (`setup`, `train_dataloader` and the rest) from `base.py`.

    RowData (base.py)
        Arrays (arrays.py): NumPy arrays or tensors in memory
            Synthetic (synthetic.py)
        Table (table.py): files or a DataFrame
            Boston (boston.py)

`user_loader.py` adapts a DataLoader that is not ours, and `read_loader.py` reads one into `Arrays`.
`batch_hooks.py` and `hooked_rows.py` send our passes over the rows through a user's batch hooks.
`ranks.py` describes a Trainer's processes.
The work of reading, shuffling and batching is done in `engine/tables/` and `engine/store/`.
"""
