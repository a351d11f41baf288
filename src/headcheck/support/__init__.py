"""What every part needs: errors, files, tables, settings, progress and report formats."""
