"""The paper's tables. Each `build_*` function returns the tables of one section of tables.md."""
