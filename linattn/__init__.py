"""Everything an exported model runs."""
