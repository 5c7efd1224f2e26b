"""Write the workbook of made-up tickets from which the tests of `init --data` start.

usage: make_tickets.py
"""

from pathlib import Path

from openpyxl import Workbook
from peers import FIXTURES


def write_tickets(path: Path, count: int) -> None:
    """The sheet has a title above its header, numbers as ids and ratings, and a column with one value."""
    workbook = Workbook()
    sheet = workbook.active
    sheet.append(["Tickets of March"])
    sheet.append(["Ticket", "Subject", "Body", "Channel", "Team", "Refund", "Stars"])
    for index in range(count):
        team, body = [("billing", "I paid twice"), ("shipping", "It is late")][index % 2]
        refund = "yes" if index % 4 == 0 else "No"
        sheet.append([1000 + index, f"Order {index}", body, "mail", team, refund, 1 + index % 3])
    path.parent.mkdir(exist_ok=True)
    workbook.save(path)


if __name__ == "__main__":
    write_tickets(FIXTURES / "tickets/tickets.xlsx", 20)
