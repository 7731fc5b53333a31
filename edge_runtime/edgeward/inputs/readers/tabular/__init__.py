"""The reader of all delimited and Parquet tables. A format only declares which columns make up a flow."""
