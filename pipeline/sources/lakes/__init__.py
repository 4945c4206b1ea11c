"""Delta Lake, Iceberg and Lance: tables whose log says which of their files, and which rows in them, are live."""
