"""From files and arrays to batches: reading, the schema, the store of rows, the DataModules."""
