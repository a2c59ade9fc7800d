from slm_cli.data.records import choose_fields, read_record


def test_an_instruction_keeps_its_system_message_and_history():
    row = {"system": "Be brief.", "history": [["One?", "1"]], "instruction": "Two?", "output": "2"}
    messages = read_record(row, choose_fields(list(row), "text"))
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "Be brief."),
        ("user", "One?"),
        ("assistant", "1"),
        ("user", "Two?"),
        ("assistant", "2"),
    ]
