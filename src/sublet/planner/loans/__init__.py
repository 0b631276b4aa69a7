"""Lending idle bookings to queued work.

A lender's claims stay in the ledger, so every promise is judged as if all lenders took back at this instant.
"""
