"""Telling people of events, through a site's command or webhook."""
