"""From a prompt to a reply, in as many engine requests as it takes. No database, no locks."""
