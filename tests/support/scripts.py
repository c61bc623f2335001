"""Text in eleven scripts, with the marks, digits and spaces on which word splitters differ."""

SCRIPTS = {
    "Latin": "It's 12345 o'clock:  DON'T wait, cafe\u0301 café!\r\n\tViệt Nam\n\n",
    "Cyrillic": "Съешь же ещё этих мягких французских булок, да выпей чаю.",
    "Greek": "Ξεσκεπάζω την ψυχοφθόρα βδελυγμία.",
    "Arabic": "السَّلَامُ عَلَيْكُمْ وَرَحْمَةُ الله ١٢٣",
    "Hebrew": "שָׁלוֹם עֲלֵיכֶם, מה שלומך?",
    "Devanagari": "नमस्ते दुनिया, हिन्दी में लिखी हुई किताब १२३",
    "Thai": "สวัสดีครับ วันนี้อากาศดีมาก ที่นี่มีน้ำ",
    "Tamil": "வணக்கம் உலகம், தமிழ் மொழி",
    "Han": "今天天气很好。我们去公园散步吧",
    "Kana": "こんにちは、カタカナとｶﾀｶﾅ。か\u3099 🙂👩‍👩‍👧",
    "Hangul": "안녕하세요 세계 \u1112\u1161\u11ab글",
}
TEXTS = [*SCRIPTS.values(), " " + " ".join(SCRIPTS.values())]
