"""The report: a summary and a page that explain one device's memory over a job."""
