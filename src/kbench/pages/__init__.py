"""Terminal tables, figures and pages."""
