"""The scripts that read a framework's file, and write it as MLIR. Only a `ScriptedImporter` runs them."""
